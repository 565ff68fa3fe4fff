package fleet

import (
	"testing"
	"time"

	"warmpath/daemon/fleet/probe"
)

func TestSleepOutlastsOneFailedScrapeButNotMany(t *testing.T) {
	var s sleep
	start := time.Now()
	f := func(second time.Duration, scrape *probe.Scrape, want bool) {
		t.Helper()
		s.note(start.Add(second*time.Second), scrape)
		if s.asleep != want {
			t.Errorf("at %d s, asleep is %v", second, s.asleep)
		}
	}
	f(0, &probe.Scrape{Asleep: true}, true)
	f(2, nil, true)
	f(6, nil, false)
	f(7, &probe.Scrape{Asleep: true}, true)
	f(8, &probe.Scrape{}, false)
}
