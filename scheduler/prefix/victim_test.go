package prefix

import "testing"

func TestVictimIsTheFirstEmptySlotOrElseTheOldest(t *testing.T) {
	const empty, present = -1000, 5
	for name, test := range map[string]struct {
		ages [slotsPerBucket]int
		want int
	}{
		"empty slots":            {[...]int{3, 900_000, empty, 1, empty, 1, 1, 1}, 2},
		"only the last is empty": {[...]int{3, 2, 1, 1, 1, 1, 1, empty}, 7},
		"the first of a tie":     {[...]int{1, 4, 2, 4, 0, 0, 0, 0}, 1},
		"all are new":            {[...]int{0, 0, 0, 0, 0, 0, 0, 0}, 0},
		"the epoch has wrapped":  {[...]int{1, 5, 4, 6, 0, 0, 0, 0}, 3},
		"a writer is ahead":      {[...]int{-1, 0, 0, 0, 0, 0, 1, -2}, 6},
	} {
		var b bucket
		for i, age := range test.ages {
			if age != empty {
				b[i].Store(1<<63 | forkMask | uint64(present-age)&epochMask)
			}
		}
		if victim(&b, present) != &b[test.want] {
			t.Errorf("%s: slot %d is not the victim", name, test.want)
		}
	}
}
