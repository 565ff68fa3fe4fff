package admission

import (
	"errors"
	"strings"
	"testing"
	"time"
)

// push queues an entry named by its tenant's letter and its rank's digit.
func push(q *Queue[string], priority Priority, names ...string) (last *Entry[string]) {
	for _, name := range names {
		last = &Entry[string]{Value: name, Priority: priority, Flow: Flow{Tenant: name[:1]}, Rank: time.Duration(name[1] - '0')}
		q.Push(last)
	}
	return last
}

// serve takes one entry per pass, as happens when places free up one at a time.
func serve(q *Queue[string], n int) string {
	var order []string
	for range n {
		for e := range q.All {
			q.Serve(e)
			order = append(order, e.Value)
			break
		}
	}
	return strings.Join(order, " ")
}

func TestOrderIsPriorityThenTurnsThenRank(t *testing.T) {
	const want = "h9 a1 b5 a2 b6 a3 a4 l0"
	var q Queue[string]
	push(&q, Low, "l0")
	push(&q, Normal, "a3", "a1", "a4", "a2", "b6", "b5")
	push(&q, High, "h9")
	var listed []string
	for e := range q.All {
		listed = append(listed, e.Value)
	}
	if got := strings.Join(listed, " "); got != want {
		t.Errorf("listed %s, want %s", got, want)
	}
	if got := serve(&q, 9); got != want || q.Len() != 0 {
		t.Errorf("served %s, want %s", got, want)
	}
	for _, c := range q.classes {
		if len(c.lines) > 0 {
			t.Error("an empty flow is still held")
		}
	}
}

func TestLateTenantGetsEqualTurnsAndNoMore(t *testing.T) {
	var q Queue[string]
	push(&q, Normal, "a0", "a1", "a2", "a3", "a4", "a5")
	serve(&q, 3)
	push(&q, Normal, "b6", "b7", "b8", "b9")
	if got, want := serve(&q, 6), "b6 a3 b7 a4 b8 a5"; got != want {
		t.Errorf("served %s, want %s", got, want)
	}
}

func TestTenantThatKeepsOneWaitingCannotStarveAnother(t *testing.T) {
	var q Queue[string]
	push(&q, Normal, "a1", "a2", "a3", "a4", "a5", "a6")
	var order string
	for range 10 {
		if len(q.classes[Normal.class()].lines) == 1 {
			push(&q, Normal, "b9")
		}
		order += serve(&q, 1)
	}
	if n := strings.Count(order, "a"); n < 4 || n > 6 {
		t.Errorf("served %s, want about half each", order)
	}
}

func TestVictim(t *testing.T) {
	check := func(want string, queued map[Priority][]string, priority Priority, newcomer string) {
		t.Helper()
		var q Queue[string]
		for priority, names := range queued {
			push(&q, priority, names...)
		}
		if got := q.Victim(push(&q, priority, newcomer)).Value; got != want {
			t.Errorf("%s joining %v sheds %s, want %s", newcomer, queued, got, want)
		}
	}
	check("a0", map[Priority][]string{Normal: {"a1", "a2"}}, Normal, "a0")
	check("a3", map[Priority][]string{Normal: {"a1", "a2", "a3"}}, Normal, "b4")
	check("b1", map[Priority][]string{Normal: {"a5"}}, Normal, "b1")
	check("l1", map[Priority][]string{Normal: {"a1", "a2"}, Low: {"l1"}}, Normal, "a3")
	check("l1", map[Priority][]string{Normal: {"a1", "a2"}}, Low, "l1")
	check("a2", map[Priority][]string{Normal: {"a1", "a2"}}, High, "a3")
}

func TestAheadAndRemove(t *testing.T) {
	var q Queue[string]
	push(&q, Low, "l1")
	push(&q, High, "h1", "h2")
	middle := push(&q, Normal, "a1", "a3", "a4", "a2")
	if got := q.Ahead(push(&q, Normal, "b5")); got != 3 {
		t.Errorf("%d ahead, want the 2 of higher priority and 1 of the other tenant", got)
	}
	q.Remove(middle)
	q.Remove(middle)
	if got, want := serve(&q, q.Len()), "h1 h2 a1 b5 a3 a4 l1"; got != want || middle.Queued() {
		t.Errorf("served %s, want %s", got, want)
	}
}

func TestRefusalAdvisesWholeSeconds(t *testing.T) {
	for wait, want := range map[time.Duration]time.Duration{0: time.Second, 2100 * time.Millisecond: 3 * time.Second, time.Hour: time.Minute} {
		if r := Refuse(ErrQueueFull, wait); r.RetryAfter != want || !errors.Is(r, ErrQueueFull) {
			t.Errorf("a wait of %v gives %v after %v, want %v", wait, r, r.RetryAfter, want)
		}
	}
}

func TestParsePriority(t *testing.T) {
	for name, want := range map[string]Priority{"": Normal, "low": Low, "normal": Normal, "high": High} {
		if got, err := ParsePriority(name); got != want || err != nil {
			t.Errorf("%q gives %v, %v", name, got, err)
		}
	}
	if _, err := ParsePriority("urgent"); err == nil || !strings.Contains(err.Error(), "urgent") {
		t.Errorf("error %v", err)
	}
}
