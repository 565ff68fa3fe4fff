package replay

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	"warmpath/scheduler"
	"warmpath/scheduler/cost"
)

// The terms that are not fields of cost.Params.
const (
	holdingTerm   = "Holding"
	admissionTerm = "Admission"
)

// Terms lists what an ablation can turn off: each weight of the cost, late binding, and working-set admission.
func Terms() (names []string) {
	for field := range reflect.TypeFor[cost.Params]().Fields() {
		names = append(names, field.Name)
	}
	return append(names, holdingTerm, admissionTerm)
}

// without is the run with one of Terms turned off.
func (r Run) without(term string) Run {
	switch term {
	case holdingTerm:
		r.MaxHold, r.MaxCacheWait = -1, scheduler.DefaultMaxCacheWait
	case admissionTerm:
		r.MaxCacheWait = -1
	default:
		r.Cost = new(cost.Defaults())
		reflect.ValueOf(r.Cost).Elem().FieldByName(term).SetZero()
	}
	return r
}

// A Scenario is a trace and a way to play it.
type Scenario struct {
	Name  string
	Trace *Trace
	Run   Run
	// Paces, if above one, plays the trace at so many paces around the Run's, 2% apart. A short trace's
	// p90 is set by a few requests, and moves by a quarter with such a step.
	Paces int
}

// A Score is the geometric mean of a scenario's replays, in seconds.
type Score struct {
	// Wait is the p90 time to first token, or in a closed loop the time between the fleet's turns.
	Wait       float64 `json:"wait_seconds"`
	InterToken float64 `json:"inter_token_seconds"`
}

func (s Scenario) score(run Run) Score {
	score, paces, pace := Score{1, 1}, max(s.Paces, 1), cmp.Or(run.Pace, 1)
	for i := range paces {
		run.Pace = pace * (1 + 0.02*float64(i-paces/2))
		r := Virtual(s.Trace, run)
		wait := r.TTFTP90
		if run.ClosedLoop > 0 {
			wait = r.Seconds / float64(max(r.Requests, 1))
		}
		score.Wait *= math.Pow(wait, 1/float64(paces))
		score.InterToken *= math.Pow(r.InterToken, 1/float64(paces))
	}
	return score
}

// Scenarios returns the synthetic workloads, and the recorded ones too if corpus names their folder.
func Scenarios(corpus string) ([]Scenario, error) {
	var err error
	load := func(path string) *Trace {
		trace, loadErr := Load(path)
		err = cmp.Or(err, loadErr)
		return trace
	}
	chunked := Fleet{Chunked: true}
	var all []Scenario
	for _, name := range SyntheticNames() {
		all = append(all, Scenario{Name: name, Trace: load("synthetic:" + name), Run: Run{Fleet: chunked}})
	}
	chat := all[slices.Index(SyntheticNames(), "chat")].Trace
	all = append(all, Scenario{Name: "chat, 3 balancers", Trace: chat, Run: Run{Fleet: chunked, Balancers: 3}})
	if corpus == "" {
		return all, err
	}
	conversation, sessions := load(filepath.Join(corpus, conversationPath)), load(filepath.Join(corpus, sessionsPath))
	return append(all,
		Scenario{Name: "conversation 2.5×", Trace: conversation, Run: Run{Pace: 2.5}},
		Scenario{Name: "chunked 1.5×", Trace: conversation, Run: Run{Fleet: chunked, Pace: 1.5}},
		Scenario{Name: "mixed", Trace: conversation, Run: Run{Fleet: Fleet{Chunked: true, Mixed: true}}},
		Scenario{Name: "2×, 3 balancers", Trace: conversation, Run: Run{Pace: 2, Balancers: 3}},
		Scenario{Name: "agent 2×", Trace: load(filepath.Join(corpus, agentPath)), Run: Run{Fleet: chunked, Pace: 2}, Paces: 9},
		Scenario{Name: "closed loop 1.2×", Trace: sessions, Run: Run{ClosedLoop: 1.2, Duration: 2 * time.Hour}},
	), err
}

// An Ablation is what the scenarios score with one term turned off, as ratios to their scores with it.
type Ablation struct {
	Term   string           `json:"term"`
	Ratios map[string]Score `json:"ratios"` // by scenario
}

// Ablate replays each scenario with the defaults, and then without each of the terms in turn.
func Ablate(ctx context.Context, scenarios []Scenario, terms []string) ([]Ablation, error) {
	var ablations []Ablation
	for _, term := range terms {
		if !slices.Contains(Terms(), term) {
			return nil, fmt.Errorf("unknown term %q: use one of %v", term, Terms())
		}
		ablations = append(ablations, Ablation{term, map[string]Score{}})
	}
	for _, s := range scenarios {
		with := s.score(s.Run)
		for _, a := range ablations {
			if err := ctx.Err(); err != nil {
				return nil, err
			}
			without := s.score(s.Run.without(a.Term))
			a.Ratios[s.Name] = Score{ratio(without.Wait, with.Wait), ratio(without.InterToken, with.InterToken)}
		}
	}
	return ablations, nil
}

// ratio is 1 for a figure that a trace doesn't have, such as the gaps of one-token answers.
func ratio(a, b float64) float64 {
	if b == 0 {
		return 1
	}
	return a / b
}

// WriteAblations writes a Markdown table of how much longer the wait is without each term. Its last
// column is the largest rise in the time between tokens.
func WriteAblations(w io.Writer, scenarios []Scenario, ablations []Ablation) {
	fmt.Fprint(w, "| Without |")
	for _, s := range scenarios {
		fmt.Fprintf(w, " %s |", s.Name)
	}
	fmt.Fprintf(w, " Inter-token, at worst |\n|%s\n", strings.Repeat("---|", len(scenarios)+2))
	for _, a := range ablations {
		fmt.Fprintf(w, "| %s |", a.Term)
		worst := 0.0
		for _, s := range scenarios {
			fmt.Fprintf(w, " %s |", change(a.Ratios[s.Name].Wait))
			worst = max(worst, a.Ratios[s.Name].InterToken)
		}
		fmt.Fprintf(w, " %s |\n", change(worst))
	}
}

func change(ratio float64) string {
	if percent := int(math.Round(100 * (ratio - 1))); percent != 0 {
		return fmt.Sprintf("%+d%%", percent)
	}
	return "0"
}
