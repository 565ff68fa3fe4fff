package router

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"warmpath/guards/health"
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

// owners remembers which endpoint holds each stored response.
type owners struct {
	mu sync.Mutex
	// When recent is full it replaces older.
	recent, older map[uint64]uint64
	// searches counts the searches in progress, which write it.
	searches atomic.Int32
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

// findOwner returns the member that holds the stored response which the request names. It is nil if
// nobody holds it, since any engine can then say so in its own words.
func (p *Plan) findOwner(ctx context.Context) (*member, *openai.Error) {
	id := string(p.request.Access.id)
	if p.Route.Is(openai.CreatesResponse) {
		id = p.decoded.PreviousResponseID
	}
	if !openai.ValidID(id) {
		return nil, nil
	}
	owner, complete := p.router.owners.find(id, p.view.members), true
	if owner == nil && !p.request.dryRun {
		owner, complete = p.router.searchOwner(ctx, id, p.view.members, p.call(http.MethodGet, "/v1/responses/"+id))
	}
	switch {
	case owner != nil && owner.status() >= health.Down:
		return nil, openai.RetryLater("owner_unavailable", "the endpoint that holds response %s is down or drained", id)
	case owner == nil && !complete:
		return nil, openai.RetryLater("owner_unavailable", "not every endpoint could be asked for response %s", id)
	}
	return owner, nil
}

// searchOwner asks every engine for a response that another balancer may have placed. Putting
// the endpoint into the id would spare this, but would change the engine's response.
func (r *Router) searchOwner(ctx context.Context, id string, members []*member, call Call) (owner *member, complete bool) {
	route, _ := openai.Find([]byte(call.Path))
	var holders []*member
	for _, m := range members {
		if m.Healthy && m.Role != RolePrefill && m.obstacles[route.Index] == noObstacle {
			holders = append(holders, m)
		}
	}
	if len(holders) < 2 {
		return nil, true
	}
	defer r.owners.searches.Add(-1)
	if r.owners.searches.Add(1) > maxSearches {
		return nil, false
	}
	r.counters.ownerSearches.Inc()

	ctx, cancel := context.WithTimeout(ctx, searchTimeout)
	defer cancel()
	var (
		asking     sync.WaitGroup
		next       atomic.Int32
		found      atomic.Pointer[member]
		unanswered atomic.Bool
	)
	for range min(searchWidth, len(holders)) {
		asking.Go(func() {
			for i := int(next.Add(1)) - 1; i < len(holders) && found.Load() == nil; i = int(next.Add(1)) - 1 {
				status, _, _ := r.opts.Caller.Call(ctx, &holders[i].Member, call)
				switch {
				case status == http.StatusOK:
					found.CompareAndSwap(nil, holders[i])
					cancel()
				case status == 0 || status >= http.StatusBadGateway:
					unanswered.Store(true)
				}
			}
		})
	}
	asking.Wait()
	owner = found.Load()
	if owner != nil {
		r.owners.record(id, owner.Target)
	}
	return owner, !unanswered.Load()
}
