package router

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"warmpath/guards/quota"
	"warmpath/l7/dialect"
	"warmpath/l7/http1"
	"warmpath/l7/openai"
	"warmpath/scheduler/rules"
)

func keyed(s Settings, tenant Tenant) Settings {
	s.APIKeys = []APIKey{{Secret: "k", Tenant: "team"}, {Secret: "other", Tenant: "other"}, {Secret: "nameless"}}
	s.Tenants = map[string]Tenant{"team": tenant}
	return s
}

func TestEveryWayToAModelIsAllowedOrNot(t *testing.T) {
	settings := Settings{
		Aliases: map[string]rules.Alias{
			"to-open": {{Model: "open", Weight: 1}}, "to-closed": {{Model: "closed", Weight: 1}}, "vendor-*": {{Model: "closed", Weight: 1}},
			"canary": {{Model: "closed", Weight: 99}, {Model: "open", Weight: 1}},
		},
		Models: map[string]ModelPolicy{"down": {Fallback: []string{"closed", "open"}}},
	}
	members := []Member{
		serving("open").with(func(m *Member) {
			m.Make, m.Models = dialect.SGLang, append(m.Models, Model{ID: "lora", Parent: "open"})
		}),
		serving("closed"),
	}
	for _, c := range []struct {
		allowed, sees string
		// gets maps the members of a body to the model that serves it, or "" for a 404.
		gets map[string]string
	}{
		{"open", "canary open to-open", map[string]string{
			`"model":"open"`: "open", `"model":"to-open"`: "open", `"model":"canary"`: "open", `"n":1`: "open",
			`"model":"closed"`: "", `"model":"to-closed"`: "", `"model":"vendor-x"`: "", `"model":"down"`: "", `"model":"absent"`: "",
			`"model":"lora"`: "", `"model":"open:lora"`: "", `"model":"open","lora_path":"lora"`: "", `"model":"open","lora_path":["","lora"]`: "",
		}},
		{"to-closed vendor-*", "to-closed", map[string]string{
			`"model":"to-closed"`: "closed", `"model":"vendor-x"`: "closed", `"n":1`: "closed", `"model":"closed"`: "", `"model":"canary"`: "",
		}},
		{"down open", "canary down open to-open", map[string]string{`"model":"down"`: "open"}},
		{"vendor-model", "none", map[string]string{`"model":"vendor-model"`: ""}},
		{"lora", "lora", map[string]string{
			`"model":"lora"`: "lora", `"model":"open:lora"`: "lora", `"model":"open"`: "", `"n":1`: "", `"model":"lora","lora_path":["","lora"]`: "",
		}},
	} {
		run(t, c.allowed, keyed(settings, Tenant{Models: strings.Fields(c.allowed)}), members, func(f *fixture) {
			for members, want := range c.gets {
				p, err := f.plan(chatPath, `{"messages":[],`+members+`}`, "x-api-key", "k")
				switch {
				case want != "" && (err != nil || p.Model != want):
					f.t.Errorf("%s: got %q and %v, want %s", members, p.Model, err, want)
				case want == "" && (err == nil || err.Status != http.StatusNotFound || !strings.HasSuffix(err.Message, "available: "+strings.ReplaceAll(c.sees, " ", ", "))):
					f.t.Errorf("%s: got %q and %v, want a 404 that lists %s", members, p.Model, err, c.sees)
				}
			}
			for _, name := range []string{"open", "closed", "lora"} {
				head := &http1.Request{Method: []byte("GET"), Path: []byte("/v1/models/" + name), Head: http1.Head{Header: http1.Header{{Name: []byte("x-api-key"), Value: []byte("k")}}}}
				access, _ := f.Authorize(head)
				if body, err := f.List(f.t.Context(), &access, head); (err == nil) != strings.Contains(" "+c.sees+" ", " "+name+" ") || name == "lora" && strings.Contains(string(body), "open") {
					f.t.Errorf("/v1/models/%s: %s, %v", name, body, err)
				}
			}
		})
	}
}

func TestAFallbackNeedsToBeAllowedItself(t *testing.T) {
	settings := Settings{Models: map[string]ModelPolicy{"down": {Fallback: []string{"m"}}}}
	run(t, "", keyed(settings, Tenant{Models: []string{"down"}}), alike(1), func(f *fixture) {
		if p, err := f.plan(chatPath, chat("down", 1), "x-api-key", "k"); err == nil || err.Code != CodeNoEndpoint {
			f.t.Errorf("got %q and %v, want no endpoint", p.Model, err)
		}
		if p, err := f.plan(chatPath, chat("down", 1), "x-api-key", "other"); err != nil || p.Model != "m" {
			f.t.Errorf("another tenant got %q and %v", p.Model, err)
		}
	})
}

func TestAHeaderIsNoTenantOfAKey(t *testing.T) {
	settings := Settings{TenantHeader: "x-team", Rules: rules.List{{Tenants: []string{"team"}, Reject: true}}}
	run(t, "", keyed(settings, Tenant{}), alike(1), func(f *fixture) {
		if _, err := f.plan(chatPath, chat("m", 1), "x-api-key", "k", "x-team", "other"); err == nil {
			f.t.Error("a header evaded the rule")
		}
		for claimed, want := range map[string]string{"team": "", "guests": "guests"} {
			if p, err := f.plan(chatPath, chat("m", 1), "x-api-key", "nameless", "x-team", claimed); err != nil || p.Tenant != want {
				f.t.Errorf("claiming %s gave the tenant %q and %v", claimed, p.Tenant, err)
			}
		}
	})
}

func (f *fixture) admit() (*Admission, int) {
	head := &http1.Request{Method: []byte("POST"), Path: []byte(chatPath), Head: http1.Head{Header: http1.Header{{Name: []byte("x-api-key"), Value: []byte("k")}}}}
	access, _ := f.Authorize(head)
	a := new(Admission)
	if err := f.Plan(f.t.Context(), &Request{Access: access, Admission: a, Head: head, Body: []byte(chat("m", 1)), Received: time.Now()}, new(Plan)); err != nil {
		return a, err.Status
	}
	return a, http.StatusOK
}

func TestARequestThatIsJustEndingRefusesNobody(t *testing.T) {
	run(t, "", keyed(Settings{}, Tenant{MaxRequests: 1}), alike(1), func(f *fixture) {
		first, _ := f.admit()
		time.AfterFunc(secondLook/2, func() { first.Settle(0) })
		if _, status := f.admit(); status != http.StatusOK {
			f.t.Errorf("got %d", status)
		}
		if third, status := f.admit(); status != http.StatusTooManyRequests || third.Refused() != quota.OpenRequests {
			f.t.Errorf("got %d", status)
		}
	})
}

func TestBalancersThatCannotTalkTakeTheirShare(t *testing.T) {
	run(t, "", keyed(Settings{Balancers: 3}, Tenant{RequestsPerMinute: 6}), alike(1), func(f *fixture) {
		for i, want := range []int{200, 200, 429} {
			if _, status := f.admit(); status != want {
				f.t.Errorf("request %d got %d", i, status)
			}
		}
	})
}

func TestOneTenantCannotTakeAllPlacesToWaitForAnEngine(t *testing.T) {
	run(t, "", keyed(Settings{Models: map[string]ModelPolicy{"cold": {WaitForEngine: time.Minute}}}, Tenant{}), alike(1), func(f *fixture) {
		waited := make(chan time.Duration)
		ask := func(key string) {
			p, _ := f.plan(chatPath, chat("cold", 1), "x-api-key", key)
			waited <- p.EngineWait
		}
		for range maxWaitingForEngine {
			go ask("k")
		}
		time.Sleep(time.Second / 2)
		go ask("other")
		patient := 0
		for range maxWaitingForEngine + 1 {
			if <-waited >= time.Minute {
				patient++
			}
		}
		if most := maxWaitingForEngine*2/3 + 1; patient > most || patient < most-maxWaitingForEngine/10 {
			f.t.Errorf("%d requests waited, want up to %d", patient, most)
		}
	})
}

func TestResponsesPushNoJobOutOfItsTenantsTable(t *testing.T) {
	run(t, "", keyed(Settings{}, Tenant{Isolate: true}), alike(1), func(f *fixture) {
		v := f.view.Load()
		maker, other := Access{view: v, tenant: v.tenants["team"], Route: openai.ExtraRoute()}, Access{view: v, tenant: v.tenants["other"], Route: openai.ExtraRoute()}
		l := Lease{attempt: attempt{router: f.Router, member: v.members[0], tenant: maker.tenant}}
		l.Created("video_1")
		var response string
		for range 2 * idsPerGeneration {
			response = maker.tenant.isolation.newID()
			l.Created(response)
		}
		for _, id := range []string{"video_1", response} {
			if !f.mayName(&maker, id) || f.mayName(&other, id) {
				f.t.Errorf("%s is not its maker's alone", id)
			}
		}
	})
}
