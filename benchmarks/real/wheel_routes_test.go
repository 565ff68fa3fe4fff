//go:build real

package real

import (
	"net/http"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
	"warmpath/l7/openai"
)

// Each of these holds the paths that warmpath doesn't forward, by reason. A path can also be there
// for one method, as METHOD:PATH. A new release's path goes either here or into the table in l7/openai.
var (
	withheldOfSGLang = map[string]string{
		"controls the engine": `/abort_request /flush_cache /freeze_gc /slow_down /pd_role_switch /set_internal_state
			/configure_logging /set_trace_level /start_profile /stop_profile /pause_generation /continue_generation
			/release_memory_occupation /resume_memory_occupation /checkpoint/prepare /checkpoint/restore /scale_elastic_ep
			/start_expert_distribution_record /stop_expert_distribution_record /dump_expert_distribution_record /dumper/{id}
			/add_external_corpus /remove_external_corpus /hicache/storage-backend /hicache/storage-backend/clear
			/unified-cache/external-linker /register_transfer_engine_info`,
		"changes or reads the weights": `/load_lora_adapter /load_lora_adapter_from_tensors /unload_lora_adapter
			/update_weights_from_disk /update_weights_from_tensor /update_weights_from_distributed /update_weights_from_ipc
			/update_weight_version /begin_weight_update /end_weight_update /plugin_weight_update /get_weights_by_name
			/weights_checker /init_weights_update_group /destroy_weights_update_group /send_weights_to_remote_instance
			/init_weights_send_group_for_remote_instance /update_weights_from_tensor_checker /get_weights_checksum
			/v1/set_lora /v1/merge_lora_weights /v1/unmerge_lora_weights`,
		"tells of one engine, not of the fleet": `/ /$_ollama_root_route /health /health_generate /ready /liveness /ping /stats
			/models /model_info /v1/model_info /get_model_info /server_info /get_server_info /v1/loads /v1/list_loras /api/tags
			/checkpoint/status /is_scaling_elastic_ep /list_external_corpora /get_hicache_l3_cache_layout /get_transfer_engine_info
			/remote_instance_transfer_engine_info /get_remote_instance_transfer_engine_info /v1/actions/metadata`,
		"keeps a session that warmpath doesn't follow": `/open_session /close_session /v1/actions/generations
			/v1/actions/sessions/{id} /v1/actions/realtime /openpi/policy`,
		"is inference that an operator can add with extra_routes": `/vertex_generate /$VERTEX_ROUTE /rollout/generate
			/parse_function_call /separate_reasoning`,
		// On Ollama itself the first two also load and unload models.
		"is Ollama's own API, which an operator can add with extra_routes": `/api/chat /api/generate /api/show`,
	}
	withheldOfOmni = map[string]string{
		"controls the engine":                   `/v1/omni/sleep /v1/omni/wakeup /start_profile /stop_profile`,
		"changes the voices of one engine":      `POST:/v1/audio/voices /v1/audio/voices/{id}`,
		"tells of one engine, not of the fleet": `/health`,
		"keeps a session that warmpath doesn't follow": `/v1/realtime/sessions /v1/realtime/sessions/{id}/step
			/v1/realtime/sessions/{id}/reset /v1/realtime/sessions/{id}/close /v1/realtime/sessions/{id}/status
			/v1/realtime/robot/openpi`,
	}
)

func TestRoutesOfSGLang(t *testing.T) {
	checkSourceRoutes(t, withheldOfSGLang, "sglang/srt/entrypoints", "sglang/multimodal_gen/runtime/entrypoints")
}

func TestRoutesOfOmni(t *testing.T) { checkSourceRoutes(t, withheldOfOmni, "vllm_omni/entrypoints") }

var typedParameter = regexp.MustCompile(`\{[\w:]+\}`)

func checkSourceRoutes(t *testing.T, withheld map[string]string, folders ...string) {
	args := []string{"python/source_routes.py"}
	for _, folder := range folders {
		args = append(args, filepath.Join(installed(t, "WARMPATH_WHEELS"), folder))
	}
	// With no OpenAPI document the engine is sent whatever warmpath would forward.
	e := engine.StartFor(t, engine.Options{Unmounted: []string{"/openapi.json"}})
	d := daemontest.Start(t, daemontest.Options{Endpoints: []string{e.URL}})

	table, denied, met := map[string]openai.Route{}, map[string]bool{}, map[string]bool{}
	for _, r := range openai.Routes() {
		table[r.Method+":"+r.Path] = r
	}
	for _, paths := range withheld {
		for path := range strings.FieldsSeq(paths) {
			denied[path] = true
		}
	}
	served, refused := 0, 0
	for line := range strings.Lines(run(t, nil, "python3", args...)) {
		method, path, _ := strings.Cut(typedParameter.ReplaceAllString(strings.TrimSpace(line), "{id}"), " ")
		key := method + ":" + path
		met[path], met[key] = true, true
		route, forwarded := table[key]
		if forwarded == (denied[path] || denied[key]) {
			t.Errorf("%s %s must be in the route table or withheld, and not both", method, path)
			continue
		}
		before := e.Count()
		answer := sendTo(d, &route, method, strings.Replace(path, "{id}", "demo", 1))
		switch {
		case !forwarded:
			refused++
			if !isOwnAnswer(method+" "+path, answer.Status) || e.Count() != before {
				t.Errorf("%s %s was not withheld by warmpath: %d %s", method, path, answer.Status, answer.Body)
			}
		case answer.Endpoint() != "" || route.Is(openai.Local) && (answer.Status == http.StatusOK || e.Count() > before):
			served++
		default:
			t.Errorf("%s %s was not served: %d %s", method, path, answer.Status, answer.Body)
		}
	}
	if stale := onlyIn(denied, met); len(stale) > 0 {
		t.Errorf("the engine has no %v", stale)
	}
	t.Logf("%d routes served, %d withheld", served, refused)
}

func sendTo(d *daemontest.Daemon, route *openai.Route, method, path string) daemontest.Answer {
	switch {
	case route.Is(openai.WebSocket):
		return d.Do(method, d.URL+path, "", "Connection", "Upgrade", "Upgrade", "websocket")
	case route.Is(openai.Multipart):
		return d.Do(method, d.URL+path, "model=demo", "Content-Type", "application/x-www-form-urlencoded")
	}
	return d.Do(method, d.URL+path, `{"model":"demo"}`)
}
