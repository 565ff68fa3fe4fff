package e2e

import (
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

func omni(model string) engine.Options { return engine.Options{Omni: true, Models: []string{model}} }

func postPrompt(t *testing.T, d *balancer, path, model, prompt string) answer {
	t.Helper()
	var body strings.Builder
	form := multipart.NewWriter(&body)
	must(t, form.WriteField("prompt", prompt))
	must(t, form.WriteField("model", model))
	must(t, form.Close())
	return d.Post(path, body.String(), "Content-Type", form.FormDataContentType())
}

// makeVideo returns the path of a new job, and its endpoint.
func makeVideo(t *testing.T, d *balancer, prompt string) (path, endpoint string) {
	t.Helper()
	var job struct{ ID string }
	a := want(t, postPrompt(t, d, "/v1/videos", "demo", prompt), 200)
	a.Decode(&job)
	return "/v1/videos/" + job.ID, a.Endpoint()
}

func TestMediaRoutesGoByModel(t *testing.T) {
	t.Parallel()
	text, painter, speaker := startEngine(t, engine.Options{}), startEngine(t, omni("painter")), startEngine(t, omni("speaker"))
	d := front(t, "aliases: {sora: painter}", urls(text, painter, speaker)...)
	wantFrom(t, d.Post("/v1/images/generations", `{"model":"painter","prompt":"a"}`), painter)
	wantFrom(t, postPrompt(t, d, "/v1/images/edits", "painter", "a"), painter)
	wantFrom(t, d.Do(http.MethodGet, d.URL+"/v1/audio/voices?model=speaker", ""), speaker)
	for _, a := range []answer{
		d.Post("/v1/audio/speech", `{"model":"speaker","input":"a b"}`), d.Post("/v1/audio/generate", `{"model":"speaker","input":"a b"}`),
		postPrompt(t, d, "/v1/videos/sync", "sora", "a b"),
		d.Post("/v1/videos/sync", "prompt=a+b&model=s%6Fra", "Content-Type", "application/x-www-form-urlencoded"),
	} {
		if want(t, a, 200).Body != engine.Medium("a b") {
			t.Errorf("got %s", show(a))
		}
	}
	// SGLang takes a video's JSON, so it is for the engine to refuse.
	if a := d.Post("/v1/videos", `{"model":"painter","prompt":"a"}`); a.Endpoint() != painter.URL {
		t.Errorf("got %s from %q", show(a), a.Endpoint())
	}
	before := painter.Count() + speaker.Count()
	wantRefusal(t, d.Post("/v1/images/generations", `{"model":"demo","prompt":"a"}`), 400, "don't mount")
	wantRefusal(t, d.Post("/v1/audio/speech", `{"input":"a"}`), 400, "must name one")
	wantRefusal(t, d.Post("/v1/omni/sleep", `{"model":"painter"}`), 404)
	wantRefusal(t, postPrompt(t, d, "/v1/audio/voices", "speaker", "a"), 405)
	if wantUntouched(t, text); painter.Count()+speaker.Count() != before {
		t.Error("a refused request reached an engine")
	}
}

func TestSilentMediaSpreadAndAreNoStall(t *testing.T) {
	t.Parallel()
	engines, endpoints := startFleet(t, 3, omni("demo"))
	d := front(t, "timeouts: {stall: 100ms}", endpoints...)
	var lifts []func()
	for _, e := range engines {
		lifts = append(lifts, e.Inject(engine.Fault{Path: "/v1/audio/speech", Hang: true}))
	}
	var requests []pending
	for i := range 6 {
		requests = append(requests, begin(t, d, "/v1/audio/speech", `{"model":"demo","stream":true,"input":"the same words"}`))
		eventually(t, "the request at an engine", func() bool { return engines[0].Count()+engines[1].Count()+engines[2].Count() > i })
	}
	time.Sleep(600 * time.Millisecond) // a stalled request is given up after twice timeouts.stall
	for i, e := range engines {
		if wantBlameless(t, d, e.URL); e.Count() != 2 {
			t.Errorf("%s has %d of 6 requests", e.URL, e.Count())
		}
		lifts[i]()
	}
	for _, request := range requests {
		want(t, request.wait(), 200, engine.Medium("the same words"))
	}
}

func TestVideoIsFetchedFromItsMaker(t *testing.T) {
	t.Parallel()
	text := startEngine(t, engine.Options{Models: []string{"text"}})
	endpoints := append(urls(startEngines(t, 3, omni("demo"))...), text.URL)
	first, second := front(t, "", endpoints...), front(t, "", endpoints...)
	makers := map[string]bool{}
	for i := range 6 {
		d, prompt := []*balancer{first, second}[i%2], fmt.Sprint(`a "id":"decoy" `, i)
		path, maker := makeVideo(t, first, prompt)
		makers[maker] = true
		want(t, d.Do(http.MethodGet, d.URL+path+"/content", ""), 200, engine.Medium(prompt))
		want(t, d.Do(http.MethodGet, d.URL+path, ""), 200, "completed")
		want(t, d.Do(http.MethodDelete, d.URL+path, ""), 200, "deleted")
		want(t, d.Do(http.MethodGet, d.URL+path, ""), 404, "no such video")
	}
	const searches = "warmpath_response_owner_searches_total"
	if len(makers) != 3 || first.Metric(searches) != 0 || second.Metric(searches) != 3 {
		t.Errorf("%d engines made videos, and the balancers searched %v and %v times", len(makers), first.Metric(searches), second.Metric(searches))
	}

	path, maker := makeVideo(t, first, engine.FailingVideo)
	for range 10 {
		want(t, second.Do(http.MethodGet, second.URL+path, ""), 503, `"failed"`)
	}
	wantBlameless(t, second, maker)
	wantUntouched(t, text)
}

func TestVideosAreHandedOverInAnUpgrade(t *testing.T) {
	t.Parallel()
	_, endpoints := startFleet(t, 3, omni("demo"))
	d := install(t, "listen: 127.0.0.1:0\nendpoints: ["+strings.Join(endpoints, ", ")+"]\n")
	d.WaitHealthy()
	var paths []string
	for range 3 {
		path, _ := makeVideo(t, d, "a")
		paths = append(paths, path)
	}
	d.Client.CloseIdleConnections()
	old := d.PID()
	d.Signal(syscall.SIGUSR2)
	eventually(t, "the old process to exit", func() bool { return !daemontest.Running(old) })
	for _, path := range paths {
		want(t, d.Do(http.MethodGet, d.URL+path+"/content", ""), 200, engine.Medium("a"))
	}
	if searches := d.Metric("warmpath_response_owner_searches_total"); searches != 0 {
		t.Errorf("the successor searched for %v jobs", searches)
	}
}

func TestVideosOfAllEnginesAreListed(t *testing.T) {
	t.Parallel()
	engines, endpoints := startFleet(t, 2, omni("demo"))
	d := front(t, "", endpoints...)
	want(t, d.Do(http.MethodGet, d.URL+"/v1/videos", ""), 200, `"data":[]`)
	var made, listed []string
	for range 210 { // more than one page on each engine
		path, _ := makeVideo(t, d, "a")
		made = append(made, path)
	}
	var page struct {
		Data    []struct{ ID string }
		LastID  string `json:"last_id"`
		HasMore bool   `json:"has_more"`
	}
	for range 3 {
		want(t, d.Do(http.MethodGet, d.URL+"/v1/videos?limit=80&after="+page.LastID, ""), 200).Decode(&page)
		for _, job := range page.Data {
			listed = append(listed, "/v1/videos/"+job.ID)
		}
		if page.HasMore != (len(listed) < len(made)) {
			t.Fatalf("has_more is %v after %d jobs", page.HasMore, len(listed))
		}
	}
	if !slices.Equal(slices.Sorted(slices.Values(made)), slices.Sorted(slices.Values(listed))) {
		t.Errorf("the %d jobs listed are not the %d made", len(listed), len(made))
	}
	wantRefusal(t, d.Do(http.MethodGet, d.URL+"/v1/videos?limit=many", ""), 400, "limit")
	wantRefusal(t, d.Do(http.MethodGet, d.URL+"/v1/meshes", ""), 404, "no engine mounts")
	engines[1].Inject(engine.Fault{Path: "/v1/videos", Status: 503})
	wantRefusal(t, d.Do(http.MethodGet, d.URL+"/v1/videos", ""), 503, "not every endpoint")
}

func TestExtraRoutesReadFormsAndIDs(t *testing.T) {
	t.Parallel()
	// Each engine holds the job that has its model's name.
	start := func(model string) string {
		simulated := engine.New(engine.Options{Models: []string{model}})
		return serveHTTP(t, func(w http.ResponseWriter, r *http.Request) {
			switch {
			case r.URL.Path == "/v1/upscale":
				_, _ = io.WriteString(w, model+" for "+r.FormValue("model"))
			case strings.HasPrefix(r.URL.Path, "/v1/jobs/"+model):
				_, _ = io.WriteString(w, model+" has it")
			default:
				simulated.ServeHTTP(w, r)
			}
		})
	}
	d := front(t, `aliases: {other: b}
extra_routes: [POST /v1/upscale, "GET /v1/jobs/{job_id}", "POST /v1/jobs/{id}/step"]`, start("a"), start("b"), start("c"))
	for range 3 {
		want(t, postPrompt(t, d, "/v1/upscale", "other", "p"), 200, "b for b")
		for _, job := range []string{"a", "b", "c"} {
			want(t, d.Post("/v1/jobs/"+job+"/step", "{}"), 200, job+" has it")
		}
	}
	for _, path := range []string{"/v1/jobs/", "/v1/jobs/a/step", "/v1/jobs/a%2Fb", "/v1/jobs/a.."} {
		wantRefusal(t, d.Do(http.MethodGet, d.URL+path, ""), 404, "no route")
	}
	for path, cause := range map[string]string{"/{id}": "control routes", "/v1/{id}": "control routes", "/a/{x}/{y}": "one {id}", "/a/b{id}": "whole segment"} {
		_, err := daemontest.TryStart(t, options{YAML: fmt.Sprintf(`extra_routes: ["GET %s"]`, path)})
		if err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v, want %q", path, err, cause)
		}
	}
}

func serveHTTP(t *testing.T, handle http.HandlerFunc) (url string) {
	server := httptest.NewServer(handle)
	t.Cleanup(server.Close)
	return server.URL
}
