package replay

import (
	"os"
	"path/filepath"
	"reflect"
	"testing"
	"time"
)

func TestEightBalancersWithALeaderDoAsWellAsOne(t *testing.T) {
	trace := mustLoad(t, "synthetic:documents").Head(600)
	run := Run{Balancers: 8, Leader: true}
	one, led := Virtual(trace, Run{}), Virtual(trace, run)
	if led.Failed > 0 || led.HitRate < one.HitRate-0.02 || led.TTFTP90 > 1.1*one.TTFTP90+0.1 || !reflect.DeepEqual(led, Virtual(trace, run)) {
		t.Errorf("one %+v\neight %+v", one, led)
	}
	run.LoseLeaderAt = trace.Requests[300].At
	if lost := Virtual(trace, run); lost.Failed > 0 || lost.HitRate < one.HitRate-0.03 || reflect.DeepEqual(lost, led) {
		t.Errorf("one %+v\neight that lose their leader %+v", one, lost)
	}
}

func TestALeaderKeepsTheFleetsAgentsWarm(t *testing.T) {
	run := Run{Fleet: Fleet{Engines: 2, CacheTokens: 300_000}, ClosedLoop: 2, Duration: 10 * time.Minute}
	one := Virtual(agents(t), run)
	run.Balancers, run.Leader = 3, true
	if led := Virtual(agents(t), run); led.TurnsPerSecond < 0.9*one.TurnsPerSecond || led.CacheWaitShare == 0 {
		t.Errorf("one %+v\nthree %+v", one, led)
	}
}

func TestReferenceTargetWithALeader(t *testing.T) {
	corpus := os.Getenv("WARMPATH_CORPUS")
	if corpus == "" {
		t.Skip("WARMPATH_CORPUS is not set, so the recorded trace is not replayed")
	}
	if r := Virtual(mustLoad(t, filepath.Join(corpus, conversationPath)), Run{Pace: 2, Balancers: 8, Leader: true}); r.Failed > 0 || r.TTFTP90 > 3.5 {
		t.Errorf("%+v", r)
	}
}
