package router

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"warmpath/guards/health"
	"warmpath/l7/dialect"
)

func madeBy(maker dialect.Make, contextTokens int) Member {
	return sized(contextTokens).with(func(m *Member) { m.Make = maker })
}

func agentBody(model string, textBytes int, extra string) string {
	text := strings.Repeat("x", textBytes)
	return fmt.Sprintf(`{"model":%q,%s"messages":[{"role":"user","content":%q}]}`, model, extra, text)
}

func TestWhereACountOrAnEstimateMayGo(t *testing.T) {
	vllm, sglang := dialect.VLLM, dialect.SGLang
	mixed := []Member{madeBy(vllm, 65536), madeBy(vllm, 131072)}
	const oneTool = `"tools":[{}],"tool_choice":{"type":"function"},`
	for name, c := range map[string]struct {
		members          []Member
		path, body, want string
		exact            bool
	}{
		"70 KB plausibly fits": {members: mixed, path: "/v1/messages", body: agentBody("m", 70<<10, `"max_tokens":32000,`), want: "ab"},
		"170 KB may not":       {members: mixed, path: "/v1/messages", body: agentBody("m", 170<<10, ""), want: "b"},
		"a request to truncate gets no guess": {
			members: mixed, path: "/v1/responses", body: agentBody("m", 70<<10, `"truncation":"auto",`), want: "b"},
		"nor does an engine that truncates": {
			members: []Member{madeBy(dialect.Ollama, 65536), mixed[1]}, path: chatPath, body: agentBody("m", 70<<10, ""), want: "b"},
		"vLLM's count on Messages": {
			members: []Member{madeBy(vllm, 1000), madeBy(vllm, 1001)}, path: "/v1/messages", body: agentBody("counted", 9, ""), want: "b", exact: true},
		"vLLM's count refuses": {members: []Member{madeBy(vllm, 900)}, path: "/v1/responses", body: agentBody("counted", 9, ""), want: "400"},
		"another make's is an estimate": {
			members: []Member{madeBy(vllm, 900), madeBy(sglang, 900)}, path: "/v1/responses", body: agentBody("counted", 9, ""), want: "ab"},
		"SGLang on plain chat": {members: []Member{madeBy(sglang, 2000)}, path: chatPath, body: agentBody("counted", 9, ""), want: "a", exact: true},
		"SGLang shows the model one tool": {
			members: []Member{madeBy(sglang, 900)}, path: chatPath, body: agentBody("counted", 9, oneTool), want: "a"},
		"vLLM shows it all": {members: []Member{madeBy(vllm, 900)}, path: chatPath, body: agentBody("counted", 9, oneTool), want: "400"},
	} {
		run(t, name, Settings{}, c.members, func(f *fixture) {
			f.counts = map[string]int{"counted": 1000}
			p, err := f.plan(c.path, c.body)
			got := ""
			if err != nil {
				got = fmt.Sprint(err.Status)
			} else {
				for _, o := range p.eligible.offers {
					got += o.Target.ID()
				}
			}
			if got != c.want || err == nil && p.prompt.exact != c.exact {
				f.t.Errorf("got %q with exact %v, want %q", got, p.prompt.exact, c.want)
			}
		})
	}
}

func TestARefusalForLengthClimbsToLongerContexts(t *testing.T) {
	tooLong := Outcome{End: Answered, Status: http.StatusBadRequest, TooLong: true}
	members := []Member{sized(5000), sized(5000), sized(6000), sized(7000)}
	// Neither a limit of one attempt nor the budget for retries may lose the request.
	run(t, "", Settings{Retries: Retries{Attempts: 1}}, members, func(f *fixture) {
		onlyTheLongest := func(id string, l *Lease) Outcome {
			if id == "d" {
				return works(id, l)
			}
			return tooLong
		}
		climbs := 0
		for _, r := range f.crowd("m", 4, 25, onlyTheLongest) {
			if r.status != http.StatusOK || strings.Contains(r.tried, "a") && strings.Contains(r.tried, "b") {
				f.t.Fatalf("got %d after trying %s", r.status, r.tried)
			}
			climbs += len(r.tried) - 1
		}
		if counted := f.count(`warmpath_retries_total{reason="context"}`); climbs < 25 || counted != uint64(climbs) {
			f.t.Errorf("%d retries were made, and %d counted", climbs, counted)
		}
		for _, id := range []string{"a", "b", "c"} {
			if f.status(id) != health.Ready || f.target(id).Health().Failing() {
				f.t.Errorf("%s is blamed", id)
			}
		}
		if r := f.serve(chatPath, chat("m", "endless"), always(tooLong)); r.status != http.StatusBadRequest || !strings.HasSuffix(r.tried, "d") {
			f.t.Errorf("a request that fits nowhere got %d after trying %s", r.status, r.tried)
		}
		if r := f.serve(chatPath, chat("m", "bad"), always(answers(http.StatusBadRequest))); len(r.tried) != 1 {
			f.t.Errorf("another kind of bad request tried %s", r.tried)
		}
	})
}
