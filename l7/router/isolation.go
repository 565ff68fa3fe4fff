package router

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"warmpath/l7/openai"
)

const (
	// saltPrefix begins the salts of isolated tenants. A client's own salt never reaches an engine with it.
	saltPrefix = "warmpath-"
	// idPrefix begins the ids of their responses. A nonce follows, and then its signature. Both are in hex.
	idPrefix       = "resp_wpt_"
	nonceBytes     = 12
	signatureBytes = 16

	// idsPerGeneration bounds each half of a tenant's table of ids.
	idsPerGeneration = 1 << 14
)

// An isolation derives one tenant's salt and signs its ids. It depends on the configuration alone, so every
// balancer agrees, also after a restart.
type isolation struct {
	// The first key signs, and all are accepted.
	keys [][]byte
	// salt is that of a request which has none of its own, and saltEdit puts it into a body.
	salt     string
	saltEdit []openai.Edit
}

func newIsolation(tenant string, secrets []string) *isolation {
	i := new(isolation)
	for _, secret := range secrets {
		i.keys = append(i.keys, sign([]byte(secret), "warmpath tenant 1", tenant))
	}
	i.salt = deriveSalt(i.keys[0], "")
	i.saltEdit = editSalt(i.salt)
	return i
}

func sign(key []byte, purpose, text string) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(purpose + "\x00" + text))
	return mac.Sum(nil)
}

func deriveSalt(key []byte, own string) string {
	return saltPrefix + hex.EncodeToString(sign(key, "salt", own)[:signatureBytes])
}

func editSalt(salt string) []openai.Edit {
	return []openai.Edit{{Key: "cache_salt", Value: []byte(`"` + salt + `"`)}}
}

func signedID(key []byte, nonce string) string {
	return idPrefix + nonce + hex.EncodeToString(sign(key, "response", nonce)[:signatureBytes])
}

func (i *isolation) newID() string {
	var nonce [nonceBytes]byte
	_, _ = rand.Read(nonce[:]) // it never fails
	return signedID(i.keys[0], hex.EncodeToString(nonce[:]))
}

func (i *isolation) signed(id string) bool {
	rest, ok := strings.CutPrefix(id, idPrefix)
	return ok && len(rest) == 2*(nonceBytes+signatureBytes) && slices.ContainsFunc(i.keys, func(key []byte) bool {
		return hmac.Equal([]byte(id), []byte(signedID(key, rest[:2*nonceBytes])))
	})
}

// isolate settles the edits that keep the request's cache and its stored response apart from those of other
// tenants. vLLM and SGLang store a response under the body's request_id, so nothing in the response changes.
func (p *Plan) isolate() *openai.Error {
	access, d := &p.request.Access, &p.decoded
	if !access.view.isolates || !d.IsJSON {
		return nil
	}
	i := access.tenant.isolated()
	switch {
	case i == nil && d.HasSaltPrefix(saltPrefix):
		d.CacheSalt = deriveSalt(nil, d.SaltAsSent())
		p.edits = editSalt(d.CacheSalt)
	case i == nil:
	// A client's own salt goes on dividing its tenant's cache.
	case d.SaltAsSent() != "":
		d.CacheSalt = deriveSalt(i.keys[0], d.SaltAsSent())
		p.edits = editSalt(d.CacheSalt)
	case runsModel(p.Route):
		d.CacheSalt, p.edits = i.salt, i.saltEdit
	}
	switch {
	case i != nil && p.Route.Is(openai.CreatesResponse):
		p.edits = append(slices.Clip(p.edits), openai.Edit{Key: "request_id", Value: []byte(`"` + i.newID() + `"`)})
	case strings.HasPrefix(d.ResponseID(), idPrefix):
		return openai.Errorf(http.StatusBadRequest, "invalid_request_id", "a request_id can't begin with %s", idPrefix).About("request_id")
	}
	return nil
}

func (t *tenant) isolated() *isolation {
	if t == nil {
		return nil
	}
	return t.isolation
}

// mayName reports whether a request may use the stored response or the job with that id.
func (r *Router) mayName(a *Access, id string) bool {
	if !a.view.isolates {
		return true
	}
	maker, known := r.makers.find(id)
	i := a.tenant.isolated()
	switch {
	case i != nil && i.signed(id), known && maker == a.Tenant():
		return true
	case known || strings.HasPrefix(id, idPrefix):
		return false
	// Nothing tells who has made what an extra route names.
	case a.Route.Is(openai.Extra):
		return true
	}
	// An engine may read an id of another form as one of these.
	return i == nil && openai.ValidID(id)
}

// makers remembers which isolated tenant has made each response or job. It serves for the ids that an engine
// chooses itself, which bear no signature. Each tenant has its own table, so none can push out another's.
type makers struct {
	mu     sync.Mutex
	tables map[string]*madeIDs
}

type madeIDs struct {
	// When recent is full it replaces older.
	recent, older map[string]bool
}

func (m *makers) record(tenant, id string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.tables == nil {
		m.tables = map[string]*madeIDs{}
	}
	t := m.tables[tenant]
	if t == nil {
		t = new(madeIDs)
		m.tables[tenant] = t
	}
	if t.recent[id] || t.older[id] {
		return
	}
	if t.recent == nil || len(t.recent) >= idsPerGeneration {
		t.recent, t.older = map[string]bool{}, t.recent
	}
	t.recent[id] = true
}

func (m *makers) find(id string) (tenant string, known bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for name, t := range m.tables {
		if t.recent[id] || t.older[id] {
			return name, true
		}
	}
	return "", false
}

// MakersVersion is that of ExportMakers' format.
const MakersVersion = 1

// ExportMakers serialises which isolated tenant has made each job, for a successor process.
func (r *Router) ExportMakers() []byte {
	m, ids := &r.makers, map[string][]string{}
	m.mu.Lock()
	for tenant, t := range m.tables {
		ids[tenant] = slices.AppendSeq(slices.Collect(maps.Keys(t.older)), maps.Keys(t.recent))
	}
	m.mu.Unlock()
	if len(ids) == 0 {
		return nil
	}
	// An export that hasn't changed isn't sent again.
	for _, list := range ids {
		slices.Sort(list)
	}
	data, _ := json.Marshal(ids) // strings always encode
	return data
}

// ImportMakers merges in another process's ExportMakers. It may be repeated, and under traffic.
func (r *Router) ImportMakers(data []byte) error {
	var ids map[string][]string
	if err := json.Unmarshal(data, &ids); err != nil {
		return fmt.Errorf("the table of isolated tenants' jobs is damaged: %w", err)
	}
	for tenant, list := range ids {
		for _, id := range list {
			r.makers.record(tenant, id)
		}
	}
	return nil
}
