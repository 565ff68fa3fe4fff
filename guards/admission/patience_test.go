package admission

import (
	"fmt"
	"testing"
	"time"
)

func TestPatienceAnswersClientsThatGiveUp(t *testing.T) {
	for name, c := range map[string]struct {
		gaveUp      int
		waited      time.Duration
		inQueue     bool
		later       time.Duration
		newestFirst bool
		maxWait     time.Duration
	}{
		"nobody":                  {},
		"a few":                   {gaveUp: 4, waited: 8 * time.Second, inQueue: true},
		"a quarter of waiters":    {gaveUp: 5, waited: 8 * time.Second, inQueue: true, newestFirst: true},
		"a quarter of requests":   {gaveUp: 20, waited: 8 * time.Second, inQueue: true, newestFirst: true, maxWait: 2 * time.Second},
		"on the engines":          {gaveUp: 20, waited: 2 * time.Second, maxWait: MinWait},
		"too soon to shed for":    {gaveUp: 64, waited: MinWait / 2, inQueue: true, newestFirst: true},
		"adaptive LIFO has ended": {gaveUp: 20, waited: 8 * time.Second, inQueue: true, later: lifoFor, maxWait: 2 * time.Second},
		"shedding has ended":      {gaveUp: 20, waited: 8 * time.Second, inQueue: true, later: shedFor},
	} {
		var table PatienceTable
		key, now := ShedKey{Model: "a"}, time.Minute
		for range c.gaveUp {
			table.Find(key).Arrived()
			table.Abandoned(key, now, c.waited, c.inQueue)
		}
		p := table.Find(key)
		now += c.later
		if p.NewestFirst(now) != c.newestFirst || p.MaxWait(now, Normal) != c.maxWait ||
			p.MaxWait(now, High) != 2*c.maxWait || p.MaxWait(now, Low) != c.maxWait/2 {
			t.Errorf("%s: newest first is %v, and the longest wait %v", name, p.NewestFirst(now), p.MaxWait(now, Normal))
		}
		if table.Find(ShedKey{Model: "b"}) != nil || table.Find(ShedKey{Model: "a", Pool: "batch"}) != nil {
			t.Errorf("%s: another key was affected", name)
		}
	}
}

func TestPatienceTableIsBounded(t *testing.T) {
	var table PatienceTable
	for i := range maxShedKeys + 1 {
		table.Abandoned(ShedKey{Model: fmt.Sprint(i)}, 0, MinWait, true)
	}
	if n := len(*table.known.Load()); n > maxShedKeys {
		t.Errorf("%d keys", n)
	}
}
