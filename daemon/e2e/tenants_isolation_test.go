package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
)

const isolating = "tenants: {product: {isolate: true}, research: {isolate: true}}\n"

func TestIsolatedTenantsShareNoCache(t *testing.T) {
	t.Parallel()
	e := startEngine(t, engine.Options{Timing: engine.Fast()})
	d, second := frontTeams(t, isolating, e.URL), frontTeams(t, isolating, e.URL)
	body := unique(1).JSON()
	wantHit := func(d *balancer, key []string, body string, hit bool) {
		t.Helper()
		a := want(t, d.Post(chatPath, body, key...), http.StatusOK)
		predicted := !strings.Contains(a.Header.Get("X-Warmpath-Route"), "cached_tokens=0")
		if got := e.Last().CachedTokens > 0; got != hit || predicted && !hit {
			t.Fatalf("the engine had %d tokens cached, and the route was %s", e.Last().CachedTokens, a.Header.Get("X-Warmpath-Route"))
		}
	}
	wantHit(d, product, body, false)
	salt := fields(t, e.Last().Body)["cache_salt"]
	wantHit(d, product, body, true)
	wantHit(second, product, body, true)
	wantHit(d, research, body, false)
	wantHit(d, batch, body, false)
	if string(e.Last().Body) != body {
		t.Errorf("the body of a tenant that isn't isolated became %.200s", e.Last().Body)
	}

	// A salt that has leaked is of no use to another tenant, and a client's own still divides its cache.
	for _, key := range [][]string{research, batch, product} {
		wantHit(d, key, with(body, `"cache_salt":`+salt), false)
		wantHit(d, key, with(body, `"cache_salt":`+strings.Replace(salt, "w", `\u0077`, 1)), true)
	}
	d.Post(chatPath, with(body, `"cache_salt":["a",`+salt+`]`), batch...)
	if strings.Contains(string(e.Last().Body), salt) {
		t.Error("the salt passed in a list")
	}
	if strings.Contains(d.Log()+d.Get("/api/status").Body, strings.Trim(salt, `"`)) {
		t.Error("the salt is shown")
	}
}

func storeResponse(t *testing.T, d *balancer, key []string) (id string) {
	t.Helper()
	var stored struct{ ID string }
	want(t, d.Post("/v1/responses", `{"model":"demo","input":"A secret","max_output_tokens":2}`, key...), http.StatusOK).Decode(&stored)
	return stored.ID
}

func TestIsolatedTenantsShareNoStoredResponses(t *testing.T) {
	t.Parallel()
	engines, endpoints := startFleet(t, 2, engine.Options{Timing: engine.Fast()})
	maker, other := frontTeams(t, isolating, endpoints...), frontTeams(t, isolating, endpoints...)
	following := func(id string) string {
		return fmt.Sprintf(`{"model":"demo","input":"Go on","previous_response_id":%q}`, id)
	}
	for _, owner := range []string{"product", "batch"} {
		id := storeResponse(t, maker, keyOf(owner))
		path := "/v1/responses/" + id
		for _, d := range []*balancer{maker, other} {
			before := engines[0].Count() + engines[1].Count()
			for _, stranger := range []string{"product", "research", "batch"} {
				if stranger == owner {
					continue
				}
				key := keyOf(stranger)
				for _, a := range []answer{
					d.Do(http.MethodGet, d.URL+path, "", key...), d.Do(http.MethodDelete, d.URL+path, "", key...), d.Post(path+"/cancel", "", key...),
					d.Do(http.MethodGet, d.URL+path+"/input_items", "", key...), d.Do(http.MethodGet, d.URL+strings.Replace(path, "resp_", "resp%5F", 1), "", key...),
					d.Post("/v1/responses", following(id), key...), d.Post("/v1/responses/compact", following(id), key...),
				} {
					wantRefusal(t, a, http.StatusNotFound)
				}
			}
			if sent := engines[0].Count() + engines[1].Count() - before; sent != 0 {
				t.Errorf("%d of the other tenants' requests reached an engine", sent)
			}
			want(t, d.Do(http.MethodGet, d.URL+path, "", keyOf(owner)...), http.StatusOK, id)
			want(t, d.Post("/v1/responses", following(id), keyOf(owner)...), http.StatusOK)
		}
	}

	// The engines would store a response under the id that its request gives, and so replace another.
	id := storeResponse(t, maker, product)
	replacing := fmt.Sprintf(`{"model":"demo","input":"Mine now","request_id":%q}`, id)
	wantRefusal(t, other.Post("/v1/responses", replacing, batch...), http.StatusBadRequest, "request_id")
	if a := want(t, other.Post("/v1/responses", replacing, research...), http.StatusOK); strings.Contains(a.Body, id) {
		t.Error("another tenant's response was replaced")
	}

	// A new first key signs from then on, and what the old one signed stays readable.
	other.WriteFile("keys/product", "a-newer-key\nkey-of-product\n")
	other.Restart()
	want(t, other.Do(http.MethodGet, other.URL+"/v1/responses/"+id, "", "X-Api-Key", "a-newer-key"), http.StatusOK)
}

func TestIsolatedTenantsShareNoJobs(t *testing.T) {
	t.Parallel()
	d := frontTeams(t, isolating, startEngine(t, omni("demo")).URL)
	jobs := map[string]string{}
	for _, tenant := range []string{"product", "research", "batch"} {
		var job struct{ ID string }
		form := "--b\r\nContent-Disposition: form-data; name=\"prompt\"\r\n\r\na cat\r\n--b--\r\n"
		want(t, d.Post("/v1/videos", form, keyOf(tenant, "Content-Type", "multipart/form-data; boundary=b")...), http.StatusOK).Decode(&job)
		jobs[tenant] = job.ID
	}
	for tenant := range jobs {
		list := want(t, d.Do(http.MethodGet, d.URL+"/v1/videos", "", keyOf(tenant)...), http.StatusOK)
		for owner, id := range jobs {
			read := d.Do(http.MethodGet, d.URL+"/v1/videos/"+id+"/content", "", keyOf(tenant)...)
			if own := owner == tenant; strings.Contains(list.Body, id) != own || read.Status != map[bool]int{true: 200, false: 404}[own] {
				t.Errorf("%s gets %d for the video of %s, and the list %s", tenant, read.Status, owner, list.Body)
			}
		}
	}
}
