package loop

import "time"

// timers is a heap of all of a loop's entries, with the soonest due first.
type timers []*Entry

func (t timers) Len() int           { return len(t) }
func (t timers) Less(i, j int) bool { return t[i].due.Before(t[j].due) }

func (t timers) Swap(i, j int) {
	t[i], t[j] = t[j], t[i]
	t[i].place, t[j].place = int32(i), int32(j)
}

func (t *timers) Push(entry any) {
	e := entry.(*Entry)
	e.place = int32(len(*t))
	*t = append(*t, e)
}

func (t *timers) Pop() any {
	last := len(*t) - 1
	e := (*t)[last]
	(*t)[last], *t = nil, (*t)[:last]
	return e
}

// appendDue appends the entries that are due, from a place in the heap down.
func (t timers) appendDue(due []*Entry, place int, now time.Time) []*Entry {
	if place >= len(t) || t[place].due.After(now) {
		return due
	}
	due = t.appendDue(append(due, t[place]), 2*place+1, now)
	return t.appendDue(due, 2*place+2, now)
}
