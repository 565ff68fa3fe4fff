package replay

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"
)

// agents is a trace of conversations that begin at 20,000 tokens or more, and grow by 512 a turn.
func agents(t *testing.T) *Trace {
	var lines strings.Builder
	for c := range 16 {
		var turns []string
		for n := range 20 + 2*c {
			blocks := 80 + 3*c + 2*n
			turns = append(turns, fmt.Sprintf(`{"think":%d,"in":%d,"out":60,"blocks":[[0,%d]]}`, 1+(c+n)%5, blocks*256+9, blocks))
		}
		fmt.Fprintf(&lines, `{"turns":[%s]}`+"\n", strings.Join(turns, ","))
	}
	return mustLoad(t, write(t, t.TempDir(), "agents.jsonl", lines.String()))
}

func TestClosedLoopWaitsForAnswerAndThought(t *testing.T) {
	turn := `{"think":500,"in":10240,"out":1,"blocks":[[0,40]]}`
	trace := mustLoad(t, write(t, t.TempDir(), "one.jsonl", `{"turns":[`+turn+`,`+turn+`]}`))
	// Each pause is cut to 120 s. Every playing of the conversation is new, so its first turn takes 1.024 s.
	for _, rule := range Rules() {
		r := Virtual(trace, Run{Rule: rule, Fleet: Fleet{Engines: 1}, ClosedLoop: 0.01})
		if math.Abs(r.TurnsPerSecond*120.512-1) > 0.01 || math.Abs(r.HitRate-0.5) > 0.01 || math.Abs(r.TTFTMax-1.024) > 1e-6 {
			t.Errorf("%s: %+v", rule, r)
		}
	}
}

func TestClientsThatGiveUpSendTheTurnAgain(t *testing.T) {
	for _, rule := range []Rule{Warmpath, LLMD} {
		run := Run{Rule: rule, Fleet: Fleet{Engines: 2, CacheTokens: 200_000}, ClosedLoop: 3, Duration: 10 * time.Minute}
		patient := Virtual(agents(t), run)
		run.Patience = 20 * time.Second
		if hasty := Virtual(agents(t), run); patient.Retries != 0 || hasty.Retries == 0 || hasty.Requests == 0 {
			t.Errorf("%s:\n%+v\n%+v", rule, patient, hasty)
		}
	}
}

func TestAgentsBeyondTheCacheStayWarm(t *testing.T) {
	run := Run{Fleet: Fleet{Engines: 2, CacheTokens: 300_000}, ClosedLoop: 2, Duration: 20 * time.Minute}
	with := Virtual(agents(t), run)
	run.MaxCacheWait = -1
	if without := Virtual(agents(t), run); with.TurnsPerSecond < 1.5*without.TurnsPerSecond || with.TTFTP50 > 2 || without.CacheWaitShare > 0 {
		t.Errorf("with admission %+v\nwithout %+v", with, without)
	}
}
