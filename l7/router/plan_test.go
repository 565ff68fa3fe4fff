package router

import (
	"cmp"
	"fmt"
	"maps"
	"strings"
	"testing"

	"warmpath/scheduler/rules"
)

func inPool(name string) func(*Member) { return func(m *Member) { m.Pools = []string{name} } }
func asRole(role Role) func(*Member)   { return func(m *Member) { m.Role = role } }
func isDown(m *Member)                 { m.Healthy = false }
func isDrained(m *Member)              { m.Drained = true }
func onlyEmbeds(m *Member)             { m.Mounted = map[string]bool{"/v1/embeddings": true} }

func sized(tokens int) Member {
	return Member{Healthy: true, Models: []Model{{ID: "counted", ContextTokens: tokens}, {ID: "m", ContextTokens: tokens}}}
}

var (
	m       = serving("m")
	unknown = Member{}
	adapted = Member{Healthy: true, Models: []Model{{ID: "counted", ContextTokens: 500}, {ID: "lora", Parent: "counted"}}}
)

func TestCandidatesAndRefusals(t *testing.T) {
	for name, c := range map[string]struct {
		members    []Member
		settings   Settings
		path, body string
		// want is the candidates, or an error's status, code and the start of any part of its message.
		want string
	}{
		"by model":                  {members: []Member{m, serving("other"), m}, want: "ac"},
		"one that lists none":       {members: []Member{m, serving()}, want: "ab"},
		"a name that nobody lists":  {members: []Member{m, serving()}, body: chat("x", 1), want: "b"},
		"an adapter":                {members: []Member{serving("counted"), adapted.with(func(m *Member) { m.Models = []Model{{ID: "counted"}, m.Models[1]} }), serving()}, body: chat("lora", 1), want: "b"},
		"an adapter's context":      {members: []Member{adapted}, body: chat("lora", 1), want: "400 context_length_exceeded 500"},
		"down and drained":          {members: []Member{m.with(isDown), m, m.with(isDrained)}, want: "b"},
		"all down or drained":       {members: []Member{m.with(isDown), m.with(isDrained)}, want: "503 no_endpoint 1 down or not yet reached, 1 drained"},
		"no fleet":                  {want: "503 no_endpoint configured"},
		"an unknown model":          {members: []Member{m}, body: chat("y", 1), want: "404 model_not_found available: m"},
		"perhaps an unreached one":  {members: []Member{m, unknown}, body: chat("y", 1), want: "503 no_endpoint 1 are down or not yet reached"},
		"unreached but drained":     {members: []Member{m, unknown.with(isDrained)}, body: chat("y", 1), want: "404 model_not_found"},
		"down with other models":    {members: []Member{m, serving("z").with(isDown)}, body: chat("y", 1), want: "404 model_not_found"},
		"a route nobody mounts":     {members: []Member{m.with(onlyEmbeds)}, want: "404 route_not_found"},
		"a route that one may have": {members: []Member{m.with(onlyEmbeds), unknown}, want: "503 no_endpoint not yet reached"},
		"a route that one mounts":   {members: []Member{m.with(onlyEmbeds), m}, want: "b"},
		"no model named":            {members: []Member{m, m}, body: `{"messages":[]}`, want: "ab"},
		"none named of several":     {members: []Member{m, serving("z")}, body: `{"messages":[]}`, want: "400 model_required m, z"},
		"bad JSON":                  {members: []Member{m}, body: `{`, want: "400 invalid_json"},
		"a control route":           {members: []Member{m}, path: "/sleep", want: "404 route_not_found"},
		"a wrong method":            {members: []Member{m}, path: "GET " + chatPath, want: "405 method_not_allowed"},
		"no key":                    {members: []Member{m}, settings: Settings{APIKeys: []APIKey{{Secret: "k"}}}, want: "401 invalid_api_key"},
		"every key revoked":         {members: []Member{m}, settings: Settings{RequireKey: true}, want: "401 invalid_api_key"},
		"tools where none are allowed": {
			members: []Member{serving("plain")}, body: `{"model":"plain","tools":[{}]}`, want: "400 tools_not_allowed"},
		"an alias": {
			members: []Member{m, serving("z")}, settings: Settings{Aliases: map[string]rules.Alias{"m": {{Model: "z"}}}}, want: "b"},
		"a rule's pool": {
			members: []Member{m, m.with(inPool("p"))}, settings: Settings{Rules: rules.List{{Pool: "p"}}}, want: "b"},
		"an empty pool": {
			members: []Member{m}, settings: Settings{Rules: rules.List{{Pool: "p"}}}, want: `503 no_endpoint pool "p"`},
		"a rule on an exact count": {
			members: []Member{sized(0)}, settings: Settings{Rules: rules.List{{Reject: true, MinTokens: 999, Message: "long"}}}, body: chat("counted", 1),
			want: "400 rejected_by_rule long"},
		"an exact count fits":       {members: []Member{sized(1000), sized(1001), sized(0)}, body: chat("counted", 1), want: "bc"},
		"an exact count fits none":  {members: []Member{sized(1000)}, body: chat("counted", 1), want: "400 context_length_exceeded 1000"},
		"an estimate":               {members: []Member{sized(10), sized(20)}, want: "b"},
		"an estimate, longest down": {members: []Member{sized(10), sized(20).with(isDown)}, want: "a"},
		"a split":                   {members: []Member{m.with(asRole(RolePrefill)), m.with(asRole(RoleDecode))}, want: "a"},
		"a split's prefill is down": {members: []Member{m.with(asRole(RolePrefill)).with(isDown), m.with(asRole(RoleDecode))}, want: "b"},
		"a split's decode is down": {
			members: []Member{m.with(asRole(RolePrefill)), m.with(asRole(RoleDecode)).with(isDown)}, want: "503 no_endpoint 1 lacking a prefill or decode partner"},
		"a route that isn't split": {
			members: []Member{m.with(asRole(RolePrefill)), m.with(asRole(RoleDecode))}, path: "/v1/embeddings", want: "ab"},
		"a stored response":       {members: alike(3), path: "GET /v1/responses/resp_b", want: "b"},
		"a follow-up":             {members: alike(3), path: "/v1/responses", body: `{"model":"m","previous_response_id":"resp_b"}`, want: "b"},
		"a response nobody holds": {members: alike(2), path: "GET /v1/responses/resp_x", want: "ab"},
	} {
		run(t, name, c.settings, c.members, func(f *fixture) {
			f.counts, f.stored = map[string]int{"counted": 1000}, map[string]string{"b": "resp_b"}
			p, err := f.plan(cmp.Or(c.path, chatPath), cmp.Or(c.body, chat("m", 1)))
			if err == nil {
				var l Lease
				err = p.Reserve(f.t.Context(), RoleBoth, &l)
				l.Finish(whole)
			}
			if err != nil {
				words := append(strings.SplitN(c.want, " ", 3), "", "")
				if fmt.Sprint(err.Status) != words[0] || err.Code != words[1] || !strings.Contains(err.Message, words[2]) ||
					(err.Status == 503) != (err.RetryAfterSeconds > 0) {
					f.t.Errorf("got %+v, want %s", *err, c.want)
				}
				return
			}
			got := ""
			for _, e := range p.ask.Candidates {
				got += e.ID()
			}
			if got != c.want {
				f.t.Errorf("the candidates are %q, want %q", got, c.want)
			}
		})
	}
}

func TestExplainQuotesEachFiltersReason(t *testing.T) {
	members := []Member{
		sized(2000), serving("z"), sized(2000).with(inPool("p")), sized(2000).with(onlyEmbeds), sized(10),
		sized(2000).with(isDown), sized(2000).with(isDrained), sized(2000), sized(2000).with(asRole(RolePrefill)), unknown,
	}
	run(t, "", Settings{Rules: rules.List{{Name: "all", Pool: DefaultPool}}}, members, func(f *fixture) {
		f.counts = map[string]int{"counted": 1000}
		f.eject("h")
		x, err := f.Explain(f.t.Context(), "", nil, []byte(chat("counted", 1)))
		if err != nil {
			f.t.Fatal(err)
		}
		got := map[string]string{}
		for _, excluded := range x.Excluded {
			got[excluded.Endpoint] = excluded.Reason
		}
		want := map[string]string{
			"b": "does not serve the model", "c": "is not in the pool", "d": "does not serve the route", "e": "its context is too short",
			"f": "unhealthy", "g": "drained", "h": "ejected: it hung up", "i": "only does prefill", "j": "unhealthy",
		}
		if !maps.Equal(got, want) || x.Choice != "a" || len(x.Candidates) != 1 || x.Rule != "all" || !x.Exact || x.PromptTokens != 1000 {
			f.t.Errorf("got %+v", x)
		}
	})
}

func TestAChangeToOneEngineLeavesTheOthersAsTheyAre(t *testing.T) {
	run(t, "", Settings{}, []Member{adapted, adapted, adapted}, func(f *fixture) {
		before := f.view.Load().members
		f.Update(Update{Changed: []Member{f.members[1].with(isDown)}, Removed: []*Target{f.target("c")}})
		after := f.view.Load().members
		if len(after) != 2 || after[0] != before[0] || after[1].Healthy || !before[1].Healthy {
			f.t.Errorf("the members went from %v to %v", before, after)
		}
		if offers := f.view.Load().model("lora").offers; len(offers) != 2 || offers[1].member != after[1] {
			f.t.Errorf("the adapter is offered by %v", offers)
		}
	})
}
