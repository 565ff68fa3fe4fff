package router

import (
	"cmp"
	"net/http"
	"testing"

	"warmpath/l7/dialect"
	"warmpath/scheduler/rules"
)

func withAdapters(kind dialect.Make, base string, adapters ...string) Member {
	m := serving(base)
	m.Make = kind
	for _, name := range adapters {
		m.Models = append(m.Models, Model{ID: name, Parent: base})
	}
	return m
}

// sent returns the candidates for a request and the body that the chosen one gets, or the refusal's code.
func (f *fixture) sent(path, body string, header ...string) (candidates, sent string) {
	p, err := f.plan(path, body, header...)
	var l Lease
	if err == nil {
		err = p.Reserve(f.t.Context(), RoleBoth, &l)
	}
	if err != nil {
		return "", err.Code
	}
	l.Finish(whole)
	for _, o := range p.candidates.offers {
		candidates += o.Target.ID()
	}
	return candidates, string(p.Body)
}

type sentCase struct{ path, body, candidates, sent string }

func (f *fixture) wantSent(cases []sentCase) {
	f.t.Helper()
	for _, c := range cases {
		if candidates, sent := f.sent(c.path, c.body); candidates != c.candidates || sent != cmp.Or(c.sent, c.body) {
			f.t.Errorf("%s %s: %q got %s, want %q and %s", c.path, c.body, candidates, sent, c.candidates, cmp.Or(c.sent, c.body))
		}
	}
}

func TestAdapterNames(t *testing.T) {
	sglang := []Member{
		withAdapters(dialect.SGLang, "m", "sql", "law"), withAdapters(dialect.SGLang, "m", "law"), withAdapters(dialect.SGLang, "s3://n", "art"),
	}
	aliases := Settings{Aliases: map[string]rules.Alias{"db": {{Model: "sql"}}, "q": {{Model: "m:sql"}}, "m*": {{Model: "m"}}}}
	run(t, "sglang", aliases, sglang, func(f *fixture) {
		f.wantSent([]sentCase{
			{chatPath, `{"model":"m"}`, "ab", ""},
			{chatPath, `{"model":"m:"}`, "ab", `{"model":"m"}`},
			{chatPath, `{"model":"sql"}`, "a", `{"model":"m:sql"}`},
			{chatPath, `{"model":"m:sql"}`, "a", ""},
			{chatPath, `{"model":"m : sql"}`, "a", `{"model":"m:sql"}`},
			{chatPath, `{"model":"org/base:sql"}`, "a", `{"model":"m:sql"}`},
			{chatPath, `{"model":"db"}`, "a", `{"model":"m:sql"}`},
			{chatPath, `{"model":"q"}`, "a", `{"model":"m:sql"}`},
			{chatPath, `{"model":"s3://n:art"}`, "c", ""},
			{chatPath, `{"model":"m","lora_path":"sql"}`, "a", `{"model":"m:sql"}`},
			{chatPath, `{"lora_path":"sql"}`, "a", `{"model":"m:sql"}`},
			{chatPath, `{"model":"law","lora_path":"sql"}`, "a", `{"model":"m:sql"}`},
			{chatPath, `{"model":"m:law","lora_path":"sql"}`, "ab", `{"model":"m:law"}`},
			{chatPath, `{"model":"m:evicted"}`, "ab", ""},
			{chatPath, `{"model":"m","lora_path":"evicted"}`, "ab", `{"model":"m:evicted"}`},
			{chatPath, `{"model":"evicted"}`, "", "model_not_found"},
			{"/v1/completions", `{"model":"m","lora_path":["sql",null,"law"]}`, "a", ""},
			{"/v1/messages", `{"model":"sql"}`, "a", `{"model":"m:sql"}`},
			{"/v1/embeddings", `{"model":"sql"}`, "a", `{"model":"m:sql"}`},
			{"/generate", `{"model":"m:sql"}`, "a", `{"model":"sql","lora_path":"sql"}`},
			{"/generate", `{"lora_path":["sql","sql"]}`, "a", ""},
			{"/tokenize", `{"model":"sql"}`, "a", ""},
			{"/v1/responses", `{"model":"sql"}`, "", "route_not_supported"},
			{"/v1/responses", `{"model":"m:evicted"}`, "", "route_not_supported"},
			{"/v1/rerank", `{"model":"m","lora_path":"sql"}`, "", "route_not_supported"},
		})
	})
	mixed := []Member{withAdapters(dialect.SGLang, "m"), withAdapters(dialect.VLLM, "m", "sql"), withAdapters(dialect.SGLang, "n", "sql")}
	run(t, "beside vllm", Settings{}, mixed, func(f *fixture) {
		f.wantSent([]sentCase{
			{chatPath, `{"model":"m:sql"}`, "b", `{"model":"sql"}`},
			{chatPath, `{"model":"n:sql"}`, "c", ""},
			{chatPath, `{"model":"m","lora_path":"sql"}`, "b", `{"model":"sql","lora_path":"sql"}`},
			{"/v1/responses", `{"model":"sql"}`, "b", ""},
		})
	})
	run(t, "vllm", Settings{}, mixed[1:2], func(f *fixture) {
		f.wantSent([]sentCase{
			{chatPath, `{"model":"m:sql"}`, "", "model_not_found"},
			{chatPath, `{"model":"M"}`, "", "model_not_found"},
			{chatPath, `{"lora_path":"sql"}`, "a", `{"lora_path":"sql","model":"sql"}`},
		})
	})
}

func TestAdapterHasOneChainOfItsOwn(t *testing.T) {
	run(t, "", Settings{}, []Member{withAdapters(dialect.SGLang, "m", "sql")}, func(f *fixture) {
		sum := func(members string) uint64 {
			p, err := f.plan("/v1/completions", `{"prompt":"text",`+members+`}`)
			if err != nil {
				f.t.Fatal(err)
			}
			return p.ask.Chain.Sum()
		}
		adapter, base := sum(`"model":"sql"`), sum(`"model":"m"`)
		if adapter == base || sum(`"model":"m:sql"`) != adapter || sum(`"model":"m","lora_path":"sql"`) != adapter {
			f.t.Error("the adapter's names differ in their chains, or share the base model's")
		}
		if scaled := sum(`"lora":[{"id":0,"scale":1}]`); scaled == base || scaled == sum(`"lora":[{"id":1,"scale":1}]`) {
			f.t.Error("llama.cpp's lora field is not in the chain")
		}
	})
}

func TestOllamaNames(t *testing.T) {
	ollama := serving("Smol:latest", "me/x:Q4").with(func(m *Member) { m.Make = dialect.Ollama })
	run(t, "", Settings{}, []Member{ollama, serving("other:latest")}, func(f *fixture) {
		for _, name := range []string{"smol", "SMOL:LATEST", "library/smol", "https://registry.ollama.ai/library/smol", "smol:local", "smol "} {
			f.wantSent([]sentCase{{chatPath, `{"model":"` + name + `"}`, "a", `{"model":"Smol:latest"}`}})
		}
		f.wantSent([]sentCase{
			{chatPath, `{"model":"ME/X:q4"}`, "a", `{"model":"me/x:Q4"}`},
			{chatPath, `{"model":"me/x"}`, "", "model_not_found"},
			{chatPath, `{"model":"other"}`, "", "model_not_found"},
			{chatPath, `{"Model":"smol"}`, "a", `{"Model":"smol","model":"Smol:latest"}`},
			{chatPath, `{"model":"smol","MODEL":"me/x:Q4"}`, "a", `{"MODEL":"me/x:Q4","model":"Smol:latest"}`},
		})
	})
}

func TestEndpointThatTakesAnyModel(t *testing.T) {
	resolves := serving("m").with(func(m *Member) { m.AnyModel = true })
	run(t, "", Settings{}, []Member{withAdapters(dialect.VLLM, "m", "sql"), resolves, withAdapters(dialect.VLLM, "n", "art")}, func(f *fixture) {
		f.wantSent([]sentCase{
			{chatPath, `{"model":"new"}`, "b", ""},
			{chatPath, `{"model":"sql"}`, "ab", ""},
			{chatPath, `{"model":"art"}`, "c", ""},
			{chatPath, `{"model":"n"}`, "c", ""},
		})
		failed, asked := tally(f.crowd("sql", 4, 10, only("b", always(answers(http.StatusNotFound)))), "b")
		if failed > 0 || asked == 0 || f.target("b").Health().Failing() {
			f.t.Errorf("%d requests failed, of which %d went first to the endpoint that can't load the adapter", failed, asked)
		}
	})
}

func TestRequestWithoutAModelTakesTheNameThatAllShare(t *testing.T) {
	run(t, "", Settings{}, []Member{serving("old", "m"), serving("m")}, func(f *fixture) {
		f.wantSent([]sentCase{{chatPath, `{}`, "ab", ""}})
	})
}
