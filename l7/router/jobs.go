package router

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"warmpath/l7/http1"
	"warmpath/l7/openai"
)

const (
	// maxListBytes bounds the engines' lists of jobs, taken together.
	maxListBytes = 16 << 20
	// firstPage asks for as many jobs as the engines give at once.
	firstPage = "?limit=100"
)

// List is the body for a route that no one engine can answer: the fleet's models, or its jobs.
func (r *Router) List(ctx context.Context, a *Access, head *http1.Request) ([]byte, *openai.Error) {
	if !a.Route.Is(openai.ListsJobs) {
		return a.listModels()
	}
	page, err := parsePage(parseQuery(head.Query))
	if err != nil {
		return nil, err
	}
	jobs, err := r.collectJobs(ctx, a, head)
	if err != nil {
		return nil, err
	}
	return page.cut(slices.DeleteFunc(jobs, func(j job) bool { return !r.mayName(a, j.ID) })), nil
}

// A job is an entry in an engine's list.
type job struct {
	ID      string  `json:"id"`
	Created float64 `json:"created_at"`
	raw     json.RawMessage
}

// UnmarshalJSON keeps the entry as it came.
func (j *job) UnmarshalJSON(data []byte) error {
	type fields job
	j.raw = slices.Clone(data)
	return json.Unmarshal(data, (*fields)(j))
}

// A collection gathers the jobs of several engines at once.
type collection struct {
	caller Caller
	call   Call
	size   atomic.Int64
	// failure is the first that an engine's answer caused.
	failure atomic.Pointer[openai.Error]

	mu   sync.Mutex
	jobs []job
	// listed is set once an engine has given a list, even an empty one.
	listed bool
}

// collectJobs fails rather than leave out the jobs of a healthy engine.
func (r *Router) collectJobs(ctx context.Context, a *Access, head *http1.Request) ([]job, *openai.Error) {
	c := collection{caller: r.opts.Caller, call: a.call(head, http.MethodGet, a.Route.Path)}
	complete := r.askAll(ctx, a, holders(a.view.members, a.Route), c.add)
	switch {
	case c.failure.Load() != nil:
		return nil, c.failure.Load()
	case !complete:
		return nil, openai.RetryLater("owner_unavailable", "not every endpoint could be asked for its jobs")
	case c.listed:
		return c.jobs, nil
	case slices.ContainsFunc(a.view.members, func(m *member) bool { return !m.Healthy && m.obstacles[a.Route.Index] == noObstacle }):
		return nil, errNoEndpoint("no endpoint that may serve %s is up", a.Route.Path)
	}
	return nil, openai.Errorf(http.StatusNotFound, "route_not_found", "no engine mounts %s", a.Route.Path)
}

// add reads one engine's list, page by page.
func (c *collection) add(ctx context.Context, m *member) (answered bool) {
	call := c.call
	for query := firstPage; ; {
		call.Path = c.call.Path + query
		status, body, err := c.caller.Call(ctx, &m.Member, call)
		var list struct {
			Data    []job
			HasMore bool `json:"has_more"`
		}
		switch {
		case err != nil || status >= http.StatusBadGateway:
			return false
		case status == http.StatusNotFound || status == http.StatusMethodNotAllowed:
			return true
		case status != http.StatusOK:
			return c.fail(max(status, http.StatusBadRequest), "an engine answered %d when asked for its jobs", status)
		case c.size.Add(int64(len(body))) > maxListBytes:
			return c.fail(http.StatusBadGateway, "the engines' lists of jobs exceed %d MiB: delete finished ones", maxListBytes>>20)
		case json.Unmarshal(body, &list) != nil:
			return c.fail(http.StatusBadGateway, "an engine's list of jobs is not valid")
		}
		c.mu.Lock()
		c.jobs, c.listed = append(c.jobs, list.Data...), true
		c.mu.Unlock()
		if !list.HasMore || len(list.Data) == 0 {
			return true
		}
		query = firstPage + "&after=" + url.QueryEscape(list.Data[len(list.Data)-1].ID)
	}
}

func (c *collection) fail(status int, format string, args ...any) (answered bool) {
	c.failure.CompareAndSwap(nil, openai.Errorf(status, "engine_failed", format, args...))
	return true
}

// A page is the part of a list that a client asks for.
type page struct {
	after     string
	ascending bool
	// limit is negative if there is none.
	limit int
}

func parsePage(query url.Values) (page, *openai.Error) {
	order := cmp.Or(query.Get("order"), "desc")
	p := page{after: query.Get("after"), ascending: order == "asc", limit: -1}
	if order != "asc" && order != "desc" {
		return p, openai.Errorf(http.StatusBadRequest, "invalid_query", "order must be asc or desc").About("order")
	}
	if query.Has("limit") {
		limit, err := strconv.Atoi(query.Get("limit"))
		if err != nil || limit < 0 {
			return p, openai.Errorf(http.StatusBadRequest, "invalid_query", "limit must be a whole number").About("limit")
		}
		p.limit = limit
	}
	return p, nil
}

// cut orders the jobs the same way on every balancer, and returns the page's body.
func (p page) cut(jobs []job) []byte {
	slices.SortFunc(jobs, func(a, b job) int { return cmp.Or(cmp.Compare(a.Created, b.Created), cmp.Compare(a.ID, b.ID)) })
	// Each rank of an engine lists the same jobs.
	jobs = slices.CompactFunc(jobs, func(a, b job) bool { return a.ID == b.ID })
	if !p.ascending {
		slices.Reverse(jobs)
	}
	if p.after != "" {
		last := slices.IndexFunc(jobs, func(j job) bool { return j.ID == p.after })
		if last < 0 {
			last = len(jobs) - 1
		}
		jobs = jobs[last+1:]
	}
	list := struct {
		Object  string            `json:"object"`
		Data    []json.RawMessage `json:"data"`
		FirstID *string           `json:"first_id"`
		LastID  *string           `json:"last_id"`
		HasMore bool              `json:"has_more"`
	}{Object: "list", Data: []json.RawMessage{}, HasMore: p.limit >= 0 && len(jobs) > p.limit}
	if list.HasMore {
		jobs = jobs[:p.limit]
	}
	for i := range jobs {
		list.Data, list.FirstID, list.LastID = append(list.Data, jobs[i].raw), &jobs[0].ID, &jobs[i].ID
	}
	body, _ := json.Marshal(list) // every entry has been parsed
	return body
}
