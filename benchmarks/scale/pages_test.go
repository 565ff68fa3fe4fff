package scale

import (
	"bytes"
	"fmt"
)

// modelList is vLLM's /v1/models for the model demo and that many LoRA adapters.
func modelList(adapters int) []byte {
	const card = `{"id":%q,"object":"model","created":1760000000,"owned_by":"vllm","root":"/models/%[1]s","parent":%s,"max_model_len":%s,` +
		`"permission":[{"id":"modelperm-%032x","object":"model_permission","created":1760000000,"allow_create_engine":false,` +
		`"allow_sampling":true,"allow_logprobs":true,"allow_search_indices":false,"allow_view":true,"allow_fine_tuning":false,` +
		`"organization":"*","group":null,"is_blocking":false}]}`
	list := fmt.Appendf(nil, `{"object":"list","data":[`+card, "demo", "null", "131072", 0)
	for i := range adapters {
		list = fmt.Appendf(append(list, ','), card, adapterName(i), `"demo"`, "null", i+1)
	}
	return append(list, "]}"...)
}

func adapterName(i int) string { return fmt.Sprintf("adapter-%04d", i) }

// metricsPage is an idle vLLM's /metrics, filled with histograms to at least size bytes as a real one is.
// The series that tell the load stand before, among and after them.
func metricsPage(size int) []byte {
	const labels = `engine="0",model_name="demo"`
	var page bytes.Buffer
	family := func(name, kind string) {
		fmt.Fprintf(&page, "# HELP %s What the engine has measured of this since it started.\n# TYPE %[1]s %s\n", name, kind)
	}
	single := func(name, kind, labels string, value float64) {
		family(name, kind)
		fmt.Fprintf(&page, "%s{%s} %.1f\n", name, labels, value)
	}
	histograms := 0
	fillTo := func(size int) {
		for ; page.Len() < size; histograms++ {
			name := fmt.Sprintf("vllm:request_stage_%d_time_seconds", histograms)
			family(name, "histogram")
			for bucket := range 22 {
				fmt.Fprintf(&page, "%s_bucket{engine=\"0\",le=\"%g\",model_name=\"demo\"} %d.0\n", name, float64(int(1)<<bucket)/1000, 977*bucket)
			}
			fmt.Fprintf(&page, "%s_count{%s} 20517.0\n%[1]s_sum{%[2]s} 8113.402719\n", name, labels)
			single(name+"_created", "gauge", labels, 1.76e9)
		}
	}
	family("process_start_time_seconds", "gauge")
	page.WriteString("process_start_time_seconds 1.76e+09\n")
	single("vllm:num_requests_running", "gauge", labels, 0)
	single("vllm:num_requests_waiting", "gauge", labels, 0)
	single("vllm:kv_cache_usage_perc", "gauge", labels, 0)
	fillTo(size / 2)
	single("vllm:prompt_tokens_total", "counter", labels, 41_000_000)
	single("vllm:generation_tokens_total", "counter", labels, 3_000_000)
	fillTo(size)
	single("vllm:cache_config_info", "gauge", `block_size="16",cache_dtype="auto",enable_prefix_caching="True",engine="0",num_gpu_blocks="65536"`, 1)
	return page.Bytes()
}
