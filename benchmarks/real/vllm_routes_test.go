//go:build real

package real

import (
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"warmpath/daemon/daemontest"
	"warmpath/l7/openai"
)

// withheld holds the paths of vLLM that warmpath doesn't forward, by reason. A new release's path
// goes either here or into the table in l7/openai.
var withheld = map[string]string{
	"controls the engine": `/abort_requests /inference/v1/abort_requests /collective_rpc /pause /resume /sleep /wake_up
		/release_kv_cache_memory /reset_encoder_cache /reset_mm_cache /reset_prefix_cache /scale_elastic_ep
		/start_profile /stop_profile /checkpoint/prepare /checkpoint/restore /v1/fault_tolerance/apply`,
	"changes the weights": `/v1/load_lora_adapter /v1/unload_lora_adapter
		/init_weight_transfer_engine /shutdown_weight_transfer_engine /start_weight_update /start_draft_weight_update
		/update_weights /finish_weight_update /update_weight_version /weight_checker`,
	"tells of one engine, not of the fleet": `/health /health_generate /ping /load /metrics /version /server_info
		/tokenizer_info /kv_event_sources /is_sleeping /is_paused /is_scaling_elastic_ep /get_world_size /weight_info
		/ready /readyz /docs /static /checkpoint/status /v1/fault_tolerance/status`,
	"is for a front end that tokenizes apart from the engine": `/v1/chat/completions/render /v1/completions/render
		/v1/messages/render /v1/responses/render /cohere/v2/chat/render /v1/chat/completions/derender /v1/completions/derender`,
	"is inference that an operator can add with extra_routes": `/generative_scoring /cohere/v2/chat`,
}

var pathParameter = regexp.MustCompile(`\{\w+\}`)

// isOwnAnswer reports whether warmpath itself gives that status on a withheld route. It has a /health of its
// own, and /v1/responses/render is a 405, because it also spells a response's id.
func isOwnAnswer(route string, status int) bool {
	if route == "GET /health" {
		return status == http.StatusOK
	}
	return status == http.StatusNotFound || status == http.StatusMethodNotAllowed
}

// checkRoutes takes vLLM's routes from its source, which shows those behind flags, and from a
// running server, which shows those that its libraries add.
func checkRoutes(t *testing.T, d *daemontest.Daemon, vllm *server) {
	routes := map[string]bool{}
	for line := range strings.Lines(run(t, nil, installed(t, "WARMPATH_VLLM")+"/bin/python", "python/routes.py")) {
		routes[pathParameter.ReplaceAllString(strings.TrimSpace(line), "{id}")] = true
	}
	var document struct{ Paths map[string]map[string]any }
	if !ok(t, call(vllm.URL+"/openapi.json", "")).Decode(&document) || len(document.Paths) == 0 {
		t.Fatal("/openapi.json lists no path")
	}
	for path, methods := range document.Paths {
		for method := range methods {
			routes[strings.ToUpper(method)+" "+pathParameter.ReplaceAllString(path, "{id}")] = true
		}
	}

	forwarded, denied := map[string]bool{}, map[string]bool{}
	for _, r := range openai.Routes() {
		forwarded[r.Method+" "+r.Path] = true
	}
	for _, paths := range withheld {
		for path := range strings.FieldsSeq(paths) {
			denied[path] = true
		}
	}
	met, allowed := map[string]bool{}, 0
	for _, route := range slices.Sorted(maps.Keys(routes)) {
		method, path, _ := strings.Cut(route, " ")
		met[path] = true
		switch {
		case forwarded[route] == denied[path]:
			t.Errorf("%s must be in the route table or in withheld, and not in both", route)
		case forwarded[route]:
			allowed++
		default:
			answer := d.Do(strings.Replace(method, "ANY", http.MethodGet, 1), d.URL+strings.Replace(path, "{id}", "a", 1), `{"model":"smol"}`)
			if !isOwnAnswer(route, answer.Status) || answer.Endpoint() != "" {
				t.Errorf("%s was not withheld by warmpath: %d %s", route, answer.Status, answer.Body)
			}
		}
	}
	if stale := onlyIn(denied, met); len(stale) > 0 {
		t.Errorf("vLLM has no %v", stale)
	}
	t.Logf("%d routes: %d served, %d withheld", len(routes), allowed, len(routes)-allowed)
}
