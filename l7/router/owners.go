package router

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"warmpath/guards/health"
	"warmpath/guards/quota"
	"warmpath/l7/openai"
)

const (
	// ownersPerGeneration bounds each half of the table. An id that has left it is searched for.
	ownersPerGeneration = 1 << 17
	// A search asks searchWidth engines at a time. At most maxSearches run at once.
	searchWidth   = 16
	maxSearches   = 256
	searchTimeout = 5 * time.Second
)

// ownersFormat opens an export, and is followed by pairs of little-endian hashes: a response's
// id, then its endpoint's.
const ownersFormat = "warmpath-owners 1\n"

// owners remembers which endpoint holds each stored response or job.
type owners struct {
	mu sync.Mutex
	// When recent is full it replaces older.
	recent, older map[uint64]uint64
	// searches counts the searches in progress, which write it.
	searches atomic.Int64
}

func (o *owners) record(id string, t *Target) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.put(xxh3.HashString(id), xxh3.HashString(t.ID()))
}

func (o *owners) put(id, endpoint uint64) {
	if o.recent == nil || len(o.recent) >= ownersPerGeneration {
		o.recent, o.older = map[uint64]uint64{}, o.recent
	}
	o.recent[id] = endpoint
}

func (o *owners) find(id string, members []*member) *member {
	key := xxh3.HashString(id)
	o.mu.Lock()
	endpoint, known := o.recent[key]
	if !known {
		endpoint, known = o.older[key]
	}
	o.mu.Unlock()
	for _, m := range members {
		if known && xxh3.HashString(m.Target.ID()) == endpoint {
			return m
		}
	}
	return nil
}

// ExportOwners serialises which endpoint holds each stored response, for a successor process.
func (r *Router) ExportOwners() []byte {
	o := &r.owners
	o.mu.Lock()
	defer o.mu.Unlock()
	data := []byte(ownersFormat)
	for _, generation := range []map[uint64]uint64{o.older, o.recent} {
		for id, endpoint := range generation {
			data = binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(data, id), endpoint)
		}
	}
	return data
}

// ImportOwners merges in another process's ExportOwners. It may be repeated, and under traffic.
func (r *Router) ImportOwners(data []byte) error {
	pairs, ok := bytes.CutPrefix(data, []byte(ownersFormat))
	if !ok || len(pairs)%16 != 0 {
		return errors.New("the table of response owners is damaged, or of an unknown version")
	}
	o := &r.owners
	o.mu.Lock()
	defer o.mu.Unlock()
	for ; len(pairs) > 0; pairs = pairs[16:] {
		id := binary.LittleEndian.Uint64(pairs)
		if _, known := o.older[id]; !known {
			o.put(id, binary.LittleEndian.Uint64(pairs[8:]))
		}
	}
	return nil
}

// findOwner returns the member that holds the stored response or the job which the request names. It
// is nil if nobody holds it, since any engine can then say so in its own words.
func (p *Plan) findOwner(ctx context.Context) (*member, *openai.Error) {
	id := string(p.request.Access.id)
	if p.Route.Is(openai.CreatesResponse | openai.ReadsResponse) {
		id = p.decoded.PreviousResponseID
	}
	if id != "" && !p.router.mayName(&p.request.Access, id) {
		return nil, openai.Errorf(http.StatusNotFound, "not_found", "nothing is stored under the id %.200q", id)
	}
	if !openai.ValidID(id) {
		return nil, nil
	}
	s := p.describeSearch(id)
	if s.route == nil {
		return nil, nil
	}
	owner, complete := p.router.owners.find(s.key, s.members), true
	if owner == nil && !p.request.dryRun {
		owner, complete = p.router.searchOwner(ctx, &p.request.Access, &s)
	}
	switch {
	case owner != nil && owner.status() >= health.Down:
		return nil, openai.RetryLater("owner_unavailable", "the endpoint that holds %s is down or drained", id)
	case owner == nil && !complete:
		return nil, openai.RetryLater("owner_unavailable", "not every endpoint could be asked for %s", id)
	}
	return owner, nil
}

// A search is how to find the holder of an id.
type search struct {
	// key stands for the id in the table of owners.
	id, key string
	// route is that of call, or nil if there is no way to ask.
	route   *openai.Route
	call    Call
	members []*member
}

func (p *Plan) describeSearch(id string) search {
	s := search{id: id, key: id, route: p.Route, members: p.view.members}
	if !p.Route.Is(openai.Extra) {
		s.route = p.Route.Lookup()
		s.call = p.call(http.MethodGet, strings.Replace(s.route.Path, openai.IDSegment, id, 1))
		return s
	}
	// Nothing but the operator's routes may reach an engine, so one of them must do for asking.
	collection, _, _ := strings.Cut(p.request.Access.pattern, openai.IDSegment)
	pattern := ""
	for _, extra := range p.view.ExtraRoutes {
		if extra.Method == http.MethodGet && strings.HasPrefix(extra.Path, collection+openai.IDSegment) && (pattern == "" || len(extra.Path) < len(pattern)) {
			pattern = extra.Path
		}
	}
	if pattern == "" {
		return search{}
	}
	s.key, s.call = collection+id, p.call(http.MethodGet, strings.Replace(pattern, openai.IDSegment, id, 1))
	if named := p.view.model(p.decoded.Model); named != nil && named.ID != "" {
		s.members = slices.DeleteFunc(slices.Clone(s.members), func(m *member) bool { return !m.lists(named.ID) })
	}
	return s
}

// searchOwner asks every engine for what another balancer may have placed. Putting the endpoint into
// the id would spare this, but would change the engine's response.
func (r *Router) searchOwner(ctx context.Context, a *Access, s *search) (owner *member, complete bool) {
	asked := holders(s.members, s.route)
	if len(asked) < 2 {
		return nil, true
	}
	r.counters.ownerSearches.Inc()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var found atomic.Pointer[member]
	complete = r.askAll(ctx, a, asked, func(ctx context.Context, m *member) (answered bool) {
		status, body, _ := r.opts.Caller.Call(ctx, &m.Member, s.call)
		// A job that has failed comes with the status of its failure.
		if status == http.StatusOK || s.route.Is(openai.NamesJob) && openai.HasID(body, s.id) {
			found.CompareAndSwap(nil, m)
			stop()
		}
		return status != 0 && status < http.StatusBadGateway
	})
	owner = found.Load()
	if owner != nil {
		r.owners.record(s.key, owner.Target)
	}
	return owner, complete
}

// holders are the members that may hold something for the route.
func holders(members []*member, route *openai.Route) (found []*member) {
	for _, m := range members {
		if m.Healthy && m.Role != RolePrefill && m.obstacles[route.Index] == noObstacle {
			found = append(found, m)
		}
	}
	return found
}

// askAll runs ask for several members at a time, and reports whether they all answered.
func (r *Router) askAll(ctx context.Context, a *Access, members []*member, ask func(context.Context, *member) (answered bool)) (complete bool) {
	var held *atomic.Int64
	if holdings := a.holdings(); holdings != nil {
		held = &holdings.Searches
	}
	defer quota.Give(held, &r.owners.searches)
	if !quota.Take(held, &r.owners.searches, maxSearches) {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, searchTimeout)
	defer cancel()
	var (
		asking         sync.WaitGroup
		next, answered atomic.Int32
	)
	for range min(searchWidth, len(members)) {
		asking.Go(func() {
			for i := int(next.Add(1)) - 1; i < len(members) && ctx.Err() == nil; i = int(next.Add(1)) - 1 {
				if ask(ctx, members[i]) {
					answered.Add(1)
				}
			}
		})
	}
	asking.Wait()
	return int(answered.Load()) == len(members)
}
