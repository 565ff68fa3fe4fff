package kube

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strconv"
	"time"
)

const (
	pageObjects   = 250
	maxPageBytes  = 64 << 20
	maxEventBytes = 8 << 20
	maxObjects    = 16384

	// answerTimeout bounds each page of a list, and the start of a watch.
	answerTimeout = 20 * time.Second
	// A watch is asked to last between this and twice as long, and is then replaced by a new list.
	watchTime = 5 * time.Minute
	// listSpacing is the least time between two lists, for watches that something ends at once.
	listSpacing = time.Second
)

var errNoAnswer = fmt.Errorf("no answer within %s", answerTimeout)

// resource is a kind of object, and which of them are wanted.
type resource struct {
	api, plural string
	// filter is labelSelector or fieldSelector.
	filter, selector string
	// whenAbsent explains a 404.
	whenAbsent string
}

type object interface {
	comparable
	name() string
}

// snapshot is all the wanted objects by name, or why they are no longer followed.
type snapshot[T object] struct {
	objects map[string]T
	err     error
}

// follower keeps a copy of the wanted objects.
type follower[T object] struct {
	client   *client
	resource resource
	latest   chan snapshot[T]
}

func newFollower[T object](c *client, r resource) *follower[T] {
	return &follower[T]{c, r, make(chan snapshot[T], 1)}
}

// run lists and watches by turns until either fails. Each list is a consistent read, so no resource
// version is carried from one watch to the next, and the copy never goes back in time.
func (f *follower[T]) run(ctx context.Context) {
	for ctx.Err() == nil {
		spaced := time.After(listSpacing)
		if err := f.listAndWatch(ctx); err != nil {
			select {
			case f.latest <- snapshot[T]{err: err}:
			case <-ctx.Done():
			}
			return
		}
		select {
		case <-spaced:
		case <-ctx.Done():
		}
	}
}

// publish replaces a snapshot that has not been taken, so that a burst of events is one change to the fleet.
func (f *follower[T]) publish(objects map[string]T) {
	select {
	case <-f.latest:
	default:
	}
	f.latest <- snapshot[T]{objects: maps.Clone(objects)}
}

func (f *follower[T]) listAndWatch(ctx context.Context) error {
	objects, version, err := f.list(ctx)
	if err != nil {
		return fmt.Errorf("list %s at %s: %w", f.resource.plural, f.client.server.Host, err)
	}
	if err := f.watch(ctx, objects, version); err != nil {
		return fmt.Errorf("watch %s at %s: %w", f.resource.plural, f.client.server.Host, err)
	}
	return nil
}

type page[T object] struct {
	Metadata struct {
		ResourceVersion string `json:"resourceVersion"`
		Continue        string `json:"continue"`
	} `json:"metadata"`
	Items []T `json:"items"`
}

func (f *follower[T]) list(ctx context.Context) (objects map[string]T, version string, err error) {
	objects = map[string]T{}
	params := url.Values{f.resource.filter: {f.resource.selector}, "limit": {strconv.Itoa(pageObjects)}}
	for range maxObjects { // a page may be empty, so the objects alone don't bound the pages
		p, err := f.page(ctx, params)
		if err != nil {
			return nil, "", err
		}
		for _, o := range p.Items {
			objects[o.name()] = o
		}
		if len(objects) > maxObjects {
			break
		}
		if p.Metadata.Continue == "" {
			return objects, p.Metadata.ResourceVersion, nil
		}
		params.Set("continue", p.Metadata.Continue)
	}
	return nil, "", errTooMany
}

var errTooMany = fmt.Errorf("more than %d match; narrow the selector", maxObjects)

func (f *follower[T]) page(ctx context.Context, params url.Values) (p page[T], err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, answerTimeout, errNoAnswer)
	defer cancel()
	body, err := f.client.get(ctx, f.resource, params)
	if err != nil {
		return p, err
	}
	defer body.Close()
	if err := json.NewDecoder(io.LimitReader(body, maxPageBytes)).Decode(&p); err != nil {
		return p, fmt.Errorf("the answer is not a whole list: %w", err)
	}
	// Any other JSON would decode as an empty list, and empty the fleet.
	if p.Metadata.ResourceVersion == "" {
		return p, errors.New("the answer is not a list: it has no resource version")
	}
	return p, nil
}

// watch publishes the listed objects and each change to them. A stream that ends or breaks is no error:
// the next list tells whether the server is still there.
func (f *follower[T]) watch(ctx context.Context, objects map[string]T, version string) error {
	lasting := watchTime + rand.N(watchTime)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timeout := time.AfterFunc(answerTimeout, func() { cancel(errNoAnswer) })
	defer timeout.Stop()
	body, err := f.client.get(ctx, f.resource, url.Values{
		f.resource.filter: {f.resource.selector}, "watch": {"true"}, "resourceVersion": {version},
		"timeoutSeconds": {strconv.Itoa(int(lasting.Seconds()))},
		// Bookmarks keep the load balancers on the way from closing a quiet watch.
		"allowWatchBookmarks": {"true"},
	})
	if err != nil {
		return unlessExpired(err)
	}
	defer body.Close()
	timeout.Reset(lasting + answerTimeout)
	// Only now, so that an account that may list but not watch fails steadily.
	f.publish(objects)

	lines := bufio.NewScanner(body)
	lines.Buffer(nil, maxEventBytes)
	for lines.Scan() {
		changed, err := apply(objects, lines.Bytes())
		if err != nil && lines.Err() == nil {
			return unlessExpired(err)
		}
		if changed {
			f.publish(objects)
		}
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("an event is over %d MiB", maxEventBytes>>20)
	}
	return nil
}

// unlessExpired drops the error that only asks for a new list.
func unlessExpired(err error) error {
	if refusal, ok := errors.AsType[status](err); ok && refusal.Code == http.StatusGone {
		return nil
	}
	return err
}

// apply takes one line of a watch.
func apply[T object](objects map[string]T, line []byte) (changed bool, err error) {
	var event struct {
		Type   string          `json:"type"`
		Object json.RawMessage `json:"object"`
	}
	if err := json.Unmarshal(line, &event); err != nil {
		return false, fmt.Errorf("an event is malformed: %w", err)
	}
	switch event.Type {
	case "ADDED", "MODIFIED", "DELETED":
	case "BOOKMARK":
		return false, nil
	case "ERROR":
		var failure status
		_ = json.Unmarshal(event.Object, &failure) // it is a failure whatever it says
		return false, failure
	default:
		return false, fmt.Errorf("an event has the unknown type %.40q", event.Type)
	}
	var o T
	if err := json.Unmarshal(event.Object, &o); err != nil {
		return false, fmt.Errorf("an event's object is malformed: %w", err)
	}
	before, known := objects[o.name()]
	switch {
	case event.Type == "DELETED":
		delete(objects, o.name())
		return known, nil
	case !known && len(objects) >= maxObjects:
		return false, errTooMany
	}
	objects[o.name()] = o
	return !known || before != o, nil
}
