package proxy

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
func (p *Proxy) ExportOwners() []byte {
	o := &p.owners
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
func (p *Proxy) ImportOwners(data []byte) error {
	pairs, ok := bytes.CutPrefix(data, []byte(ownersFormat))
	if !ok || len(pairs)%16 != 0 {
		return errors.New("the table of response owners is damaged, or of an unknown version")
	}
	o := &p.owners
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

// findOwner pins a request that names a stored response to the endpoint that holds it.
func (x *exchange) findOwner() *openai.Error {
	id := string(x.pass.id)
	if x.route.Is(openai.Stores) {
		id = x.plan.decoded.PreviousResponseID
	}
	if !openai.ValidID(id) {
		return nil
	}
	owner, complete := x.proxy.owners.find(id, x.view.members), true
	if owner == nil && x.client != nil {
		owner, complete = x.searchOwner(id)
	}
	switch x.plan.owner = owner; {
	case owner != nil && (!owner.Healthy || owner.Target.Closed()):
		return errRetryLater("owner_unavailable", "the endpoint that holds response "+id+" is down or drained")
	case owner == nil && !complete:
		return errRetryLater("owner_unavailable", "not every endpoint could be asked for response "+id)
	}
	// If nobody holds it, any engine can say so in its own words.
	return nil
}

// searchOwner asks every engine for a response that another balancer may have placed. Putting
// the endpoint into the id would spare this, but would change the engine's response.
func (x *exchange) searchOwner(id string) (owner *member, complete bool) {
	route, _ := openai.Find([]byte("/v1/responses/" + id))
	var holders []*member
	for _, m := range x.view.members {
		if m.Healthy && m.Role != RolePrefill && m.obstacle(route) == noObstacle {
			holders = append(holders, m)
		}
	}
	if len(holders) < 2 {
		return nil, true
	}
	searches := &x.proxy.owners.searches
	defer searches.Add(-1)
	if searches.Add(1) > maxSearches {
		return nil, false
	}
	x.proxy.meters.ownerSearches.Inc()

	ctx, cancel := context.WithTimeout(x.ctx, searchTimeout)
	defer cancel()
	var (
		asking     sync.WaitGroup
		next       atomic.Int32
		found      atomic.Pointer[member]
		unanswered atomic.Bool
	)
	caller := x.caller()
	for range min(searchWidth, len(holders)) {
		asking.Go(func() {
			for i := int(next.Add(1)) - 1; i < len(holders) && found.Load() == nil; i = int(next.Add(1)) - 1 {
				switch status, _, _ := caller.call(ctx, holders[i], http.MethodGet, "/v1/responses/"+id, nil); {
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
	if owner = found.Load(); owner != nil {
		x.proxy.owners.record(id, owner.Target)
	}
	return owner, !unanswered.Load()
}
