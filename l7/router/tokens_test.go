package router

import (
	"context"
	"testing"

	"warmpath/scheduler/rules"
)

// lateTokenizer counts 100 tokens. A request that doesn't wait gets an estimate of 90.
type lateTokenizer struct {
	Tokenizer
	waited, finished bool
}

func (l *lateTokenizer) Has(string) bool { return true }

func (l *lateTokenizer) Tokenize(_ context.Context, r TokenRequest, tokens *Tokens) error {
	l.waited = !r.NoWait
	*tokens = Tokens{Count: 90, Outcome: "pending", Late: l}
	if l.waited {
		*tokens = Tokens{Count: 100, Exact: true, Local: true, Outcome: "exact"}
	}
	return nil
}

func (l *lateTokenizer) Count() (int, string) {
	if l.finished {
		return 100, "exact"
	}
	return 0, "pending"
}

func (l *lateTokenizer) Await() bool {
	waited := !l.finished
	l.finished = true
	return waited
}

func (f *fixture) countLate() *lateTokenizer {
	tokenizer := &lateTokenizer{Tokenizer: f}
	f.opts.Tokenizer = tokenizer
	return tokenizer
}

func TestOnlyIDsThatCanChangeTheDecisionAreWaitedFor(t *testing.T) {
	followed := sized(9000).with(func(m *Member) { m.KVEvents = true })
	for name, test := range map[string]struct {
		members []Member
		rules   rules.List
		waits   bool
	}{
		"contexts unknown":          {members: alike(2)},
		"every context is ample":    {members: []Member{sized(9000), sized(5000)}},
		"a rule on something else":  {members: alike(1), rules: rules.List{{Pool: DefaultPool}}},
		"another model's rule":      {members: alike(1), rules: rules.List{{Models: []string{"other"}, MinTokens: 9000, Reject: true}}},
		"a rule on tokens":          {members: alike(1), rules: rules.List{{MinTokens: 9000, Reject: true}}, waits: true},
		"KV events":                 {members: []Member{sized(9000), followed}, waits: true},
		"one context may be short":  {members: []Member{sized(9000), sized(300)}, waits: true},
		"it may have to be refused": {members: []Member{sized(300)}, waits: true},
	} {
		run(t, name, Settings{Rules: test.rules}, test.members, func(f *fixture) {
			tokenizer := f.countLate()
			if _, err := f.plan(chatPath, chat("m", 1)); err != nil || tokenizer.waited != test.waits {
				f.t.Errorf("waited: %t, with the error %v", tokenizer.waited, err)
			}
			if x, err := f.Explain(f.t.Context(), "", nil, []byte(chat("m", 1))); err != nil || !x.Exact {
				f.t.Errorf("the explanation is %+v, with the error %v", x, err)
			}
		})
	}
}

func TestDecisionTakesUpALateCount(t *testing.T) {
	for name, test := range map[string]struct {
		finished     bool
		usage, count int
		outcome      string
	}{
		"still counting":            {count: 90, outcome: "pending"},
		"counted":                   {finished: true, count: 100, outcome: "exact"},
		"the engine gave its count": {finished: true, usage: 103, count: 103, outcome: "exact"},
	} {
		run(t, name, Settings{}, alike(1), func(f *fixture) {
			tokenizer := f.countLate()
			p, err := f.plan(chatPath, chat("m", 1))
			if err != nil || p.ask.PromptTokens != 90 {
				f.t.Fatalf("placed as %d tokens, with the error %v", p.ask.PromptTokens, err)
			}
			decision := p.Decision
			p.Reset()
			tokenizer.finished = test.finished
			if test.usage > 0 {
				decision.PromptTokens = test.usage
			}
			decision.CollectTokens()
			if decision.PromptTokens != test.count || decision.Tokenized != test.outcome {
				f.t.Errorf("got %d (%s)", decision.PromptTokens, decision.Tokenized)
			}
			if waited := decision.AwaitTokens(); waited == test.finished || decision.PromptTokens != max(100, test.usage) || decision.Tokenized != "exact" {
				f.t.Errorf("the log gets %d (%s), and waited: %t", decision.PromptTokens, decision.Tokenized, waited)
			}
		})
	}
}
