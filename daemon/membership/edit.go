package membership

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"warmpath/daemon/config"
	"warmpath/daemon/discovery"
	"warmpath/daemon/state"
	"warmpath/l7/upstream"
)

// maxStored bounds each list that the API can lengthen.
const maxStored = 4096

// Why an operator's change is refused. Any other error means that the request was malformed.
var (
	ErrConfigured = errors.New("is in the configuration; change its pool, role and KV events there")
	ErrFull       = fmt.Errorf("the stored list already has %d URLs, which is the limit", maxStored)
	ErrUnknown    = errors.New("no endpoint matches")
)

// An Edit is an operator's change to the stored state.
type Edit func(*state.State)

// Add adds an endpoint, changes the options of one that it added, or brings back a removed one. The URL is canonical.
func (s Sources) Add(e state.Endpoint) (Edit, error) {
	if err := errors.Join(config.CheckPlace(e.Pool, e.Role), e.KVEvents.Validate()); err != nil {
		return nil, err
	}
	configured := s.configured(e.URL)
	switch {
	case configured && e != state.Endpoint{URL: e.URL}:
		return nil, fmt.Errorf("%s %w", e.URL, ErrConfigured)
	case len(s.Stored.Endpoints) >= maxStored:
		return nil, ErrFull
	}
	return func(stored *state.State) {
		stored.Removed = without(stored.Removed, e.URL)
		stored.Endpoints = withoutEndpoint(stored.Endpoints, e.URL)
		if !configured {
			stored.Endpoints = append(stored.Endpoints, e)
		}
	}, nil
}

// Remove takes an endpoint out, and keeps it out if the configuration or discovery still names it.
func (s Sources) Remove(url string) (Edit, error) {
	named := s.configured(url) || s.discovered(url)
	if named && len(s.Stored.Removed) >= maxStored {
		return nil, ErrFull
	}
	return func(stored *state.State) {
		stored.Endpoints = withoutEndpoint(stored.Endpoints, url)
		Undrain([]string{url})(stored)
		if named {
			stored.Removed = union(stored.Removed, []string{url})
		}
	}, nil
}

// Drain closes endpoints to new requests. With move, their streams go on elsewhere.
func (s Sources) Drain(urls []string, move bool) (Edit, error) {
	if len(s.Stored.Drained) >= maxStored {
		return nil, ErrFull
	}
	return func(stored *state.State) {
		stored.Drained, stored.Moving = union(stored.Drained, urls), without(stored.Moving, urls...)
		if move {
			stored.Moving = union(stored.Moving, urls)
		}
	}, nil
}

// Undrain undoes Drain.
func Undrain(urls []string) Edit {
	return func(stored *state.State) {
		stored.Drained, stored.Moving = without(stored.Drained, urls...), without(stored.Moving, urls...)
	}
}

// Match finds the known URLs that an operator means by a URL, a host and port, or a bare host. It sorts them.
func Match(text string, known []string) ([]string, error) {
	exact, err := config.NormalizeURL(text)
	host := strings.ToLower(strings.Trim(text, " []"))
	urls := slices.DeleteFunc(union(known), func(url string) bool {
		address, _ := upstream.ParseAddress(url)
		// A host and port alone doesn't say whether the engine speaks TLS.
		return (err != nil || url != exact) && address.Hostname() != host && address.Location != text
	})
	switch {
	case len(urls) > 0:
		return urls, nil
	case err != nil && strings.Contains(text, "/"):
		return nil, fmt.Errorf("want an endpoint's URL or host: %w", err)
	}
	return nil, Unknown(text)
}

// Unknown is the error for a text that names no endpoint.
func Unknown(text string) error {
	return fmt.Errorf("%w %q; 'warmpath status' lists them", ErrUnknown, text)
}

func (s Sources) configured(url string) bool {
	return slices.ContainsFunc(s.Config.Endpoints, func(e config.Endpoint) bool { return e.URL == url })
}

func (s Sources) discovered(url string) bool {
	return slices.ContainsFunc(s.Discovered.Endpoints, func(e discovery.Endpoint) bool { return e.URL == url })
}

func without(list []string, urls ...string) []string {
	return slices.DeleteFunc(list, func(url string) bool { return slices.Contains(urls, url) })
}

func withoutEndpoint(list []state.Endpoint, url string) []state.Endpoint {
	return slices.DeleteFunc(list, func(e state.Endpoint) bool { return e.URL == url })
}
