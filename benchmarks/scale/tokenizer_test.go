package scale

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"warmpath/assets/demo"
	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/load"
	"warmpath/daemon/daemontest"
)

// slowLoop takes a template well over the default budget.
const slowLoop = `{% for a in range(9999) %}{% for b in range(9999) %}{% set c = [a, b] | tojson %}{% endfor %}{% endfor %}`

// BenchmarkSlowTokenizer compares first tokens with a tokenizer that never meets its budget, and
// with none. A rule on tokens makes every request want its ids.
func BenchmarkSlowTokenizer(b *testing.B) {
	const rule = "rules: [{min_tokens: 1000000, reject: too long}]\n"
	dir := b.TempDir()
	must(b, demo.Write(dir))
	must(b, os.WriteFile(filepath.Join(dir, "chat_template.jinja"), []byte(slowLoop), 0o600))
	s := engine.StartFor(b, engine.Options{Timing: engine.Paced(time.Millisecond), NoRecords: true, Unmounted: []string{"/tokenize"}})
	endpoints := "endpoints: [" + s.URL + "]\n"

	d := startBalancer(b, endpoints+rule, nil)
	d.awaitHealthy(1)
	without := firstTokens(b, d)
	d.Stop()

	d = startBalancer(b, endpoints+rule+"models: {demo: {tokenizer: "+dir+"}}\n", nil)
	d.awaitHealthy(1)
	daemontest.Eventually(b, "the tokenizer loads", func() bool { return strings.Contains(d.Log(), "tokenizer loaded") })
	slow := firstTokens(b, d)
	missed := d.Metric("warmpath_tokenize_total", `outcome="deadline"`) + d.Metric("warmpath_tokenize_total", `outcome="slow"`)
	if all := d.Metric("warmpath_tokenize_total"); missed != all || all == 0 {
		b.Fatalf("the tokenizer was too slow for only %v of %v requests", missed, all)
	}
	b.ReportMetric(without.P50, "none-p50-ms")
	b.ReportMetric(slow.P90-without.P90, "added-p90-ms")
	atMost(b, slow.P50-without.P50, 2, "added-p50-ms")
}

// firstTokens sends 150 new chats of 60 KB, 30 a second.
func firstTokens(b *testing.B, d *balancer) load.Percentiles {
	client, random, tick := load.NewClient(), rand.New(rand.NewPCG(1, 1)), time.NewTicker(time.Second/30)
	defer client.CloseIdleConnections()
	defer tick.Stop()
	var times load.Distribution
	for range 150 {
		chat := load.Chat{Model: "demo", MaxTokens: 4, Stream: true}
		chat.Say("user", load.Prose(random, 60_000))
		<-tick.C
		sample := load.Send(b.Context(), client, d.URL+daemontest.ChatPath, chat.Body())
		must(b, sample.Err)
		times.Add(sample.TTFT)
	}
	return times.Percentiles()
}
