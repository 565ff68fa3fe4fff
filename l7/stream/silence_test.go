package stream

import (
	"testing"
	"time"
)

// engineAtWork has a request waiting, and last produced something at a given time.
type engineAtWork struct{ now, last *time.Time }

func (e engineAtWork) Waiting() (time.Duration, bool) { return e.now.Sub(*e.last), true }

func TestWhenAnEngineIsGivenUp(t *testing.T) {
	const s = time.Second
	for name, c := range map[string]struct {
		// heard and worked are when the body last brought bytes, and when others last had output.
		heard, worked time.Duration
		waiting       bool
		// pause is how late the first wake-up comes.
		pause, want time.Duration
	}{
		"no byte":                    {want: 100 * s},
		"silent after some":          {heard: 5 * s, want: 7 * s},
		"pings in a long prefill":    {heard: 5 * s, waiting: true, worked: 200 * s, want: 100 * s},
		"nothing for anyone":         {waiting: true, worked: -time.Hour, want: 20 * s},
		"something for others":       {waiting: true, worked: 15 * s, want: 35 * s},
		"a timer that is a bit late": {heard: 5 * s, pause: s / 10, want: 7*s + s/10},
		"our own pause":              {heard: 5 * s, pause: 3 * s, want: 12 * s},
	} {
		start := time.Unix(1000, 0)
		now, last := start.Add(c.heard), start
		var waiter Waiter
		if c.waiting {
			waiter = engineAtWork{&now, &last}
		}
		silence := NewSilence(start, Timeouts{FirstByte: 100 * s, Idle: 2 * s, Stalled: 20 * s}, waiter)
		if c.heard > 0 {
			silence.Heard(now)
		}
		for late, expired := c.pause, false; !expired; late = 0 {
			due := silence.Deadline(now)
			now = due.Add(late)
			last = earliest(now, start.Add(c.worked))
			expired = silence.Expired(now, due)
		}
		if got := now.Sub(start); got != c.want+lastLook {
			t.Errorf("%s: given up after %v, want %v and a last look", name, got, c.want)
		}
	}
}
