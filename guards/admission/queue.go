package admission

import (
	"container/heap"
	"time"
)

// A Flow is the unit of fairness. Flows of one priority take turns, and a full queue sheds from its
// longest flow, so neither one tenant nor one overloaded model can crowd out the rest.
type Flow struct{ Tenant, Pool, Model string }

// An Entry is one waiting request. Its exported fields must not change while it is queued.
type Entry[T any] struct {
	Value    T
	Priority Priority
	Flow     Flow
	Rank     time.Duration // the order within a flow, lowest first

	line       *line[T]
	prev, next *Entry[T]
}

// Queued reports whether the entry is in a queue.
func (e *Entry[T]) Queued() bool { return e.line != nil }

// Last is the entry of a queued entry's flow and priority that would be served last.
func (e *Entry[T]) Last() *Entry[T] { return e.line.tail }

// A line is the entries of one flow and priority, by rank. It exists only while it has entries.
type line[T any] struct {
	head, tail *Entry[T]
	length     int
	turn       uint64 // the round in which its head is due
}

type class[T any] struct {
	lines map[Flow]*line[T]
	round uint64 // the turn last served; a new line starts here, with no credit for having been idle
}

// A Queue holds waiting requests in the order that they should be served: by priority, then by turns
// between flows, then by rank. The zero value is empty. It is not safe for concurrent use.
type Queue[T any] struct {
	classes [len(priorityNames)]class[T]
	length  int
	cursors cursors[T]
}

// Len is the number of entries.
func (q *Queue[T]) Len() int { return q.length }

// Push adds an entry. The caller keeps the queue within its bound by removing Victim.
func (q *Queue[T]) Push(e *Entry[T]) {
	c := &q.classes[e.Priority.class()]
	l := c.lines[e.Flow]
	if l == nil {
		if c.lines == nil {
			c.lines = map[Flow]*line[T]{}
		}
		l = &line[T]{turn: c.round}
		c.lines[e.Flow] = l
	}
	e.line, e.prev, e.next = l, l.tail, nil
	for e.prev != nil && e.prev.Rank > e.Rank {
		e.prev, e.next = e.prev.prev, e.prev
	}
	*l.after(e.prev), *l.before(e.next) = e, e
	l.length++
	q.length++
}

func (l *line[T]) after(e *Entry[T]) **Entry[T] {
	if e == nil {
		return &l.head
	}
	return &e.next
}

func (l *line[T]) before(e *Entry[T]) **Entry[T] {
	if e == nil {
		return &l.tail
	}
	return &e.prev
}

// Remove takes out an entry that leaves unserved. It does nothing to one that is not queued.
func (q *Queue[T]) Remove(e *Entry[T]) {
	l := e.line
	if l == nil {
		return
	}
	*l.after(e.prev), *l.before(e.next) = e.next, e.prev
	e.line, e.prev, e.next = nil, nil, nil
	q.length--
	if l.length--; l.length == 0 {
		delete(q.classes[e.Priority.class()].lines, e.Flow)
	}
}

// Serve takes out an entry and spends its flow's turn.
func (q *Queue[T]) Serve(e *Entry[T]) {
	if l := e.line; l != nil {
		c := &q.classes[e.Priority.class()]
		// A flow that could not be served keeps its place at the front, but saves up only one turn.
		if l.turn+1 < c.round {
			l.turn = c.round - 1
		}
		c.round = max(c.round, l.turn)
		if l.turn++; l.length == 1 {
			c.round = l.turn // or a flow that empties and returns would always be first
		}
		q.Remove(e)
	}
}

// Victim is the entry to shed from a full queue that newcomer has just joined: the last of the longest
// flow of the lowest priority. A flow never gives up a place for a newcomer of its own, or of a flow
// as long.
func (q *Queue[T]) Victim(newcomer *Entry[T]) *Entry[T] {
	for i := range q.classes {
		var longest *line[T]
		for _, l := range q.classes[i].lines {
			if longest == nil || l.length > longest.length || l.length == longest.length && l.tail.Rank > longest.tail.Rank {
				longest = l
			}
		}
		switch {
		case longest == nil:
		case i == newcomer.Priority.class() && longest.length == newcomer.line.length:
			return newcomer
		default:
			return longest.tail
		}
	}
	return newcomer
}

// Ahead estimates how many entries will be served before a queued one, if no more arrive.
func (q *Queue[T]) Ahead(e *Entry[T]) int {
	ahead := -1
	for i := e.Priority.class(); i < len(q.classes); i++ {
		for _, l := range q.classes[i].lines {
			if i == e.Priority.class() {
				ahead += min(l.length, e.line.length)
			} else {
				ahead += l.length
			}
		}
	}
	return ahead
}

// First is the entry that All would yield first, or nil.
func (q *Queue[T]) First() *Entry[T] {
	for e := range q.All {
		return e
	}
	return nil
}

// All yields the entries in serving order. The loop may serve or remove entries that it has been given,
// but must not otherwise change the queue, or call All.
func (q *Queue[T]) All(yield func(*Entry[T]) bool) {
	defer func() { clear(q.cursors[:cap(q.cursors)]) }()
	for i := len(q.classes) - 1; i >= 0; i-- {
		q.cursors = q.cursors[:0]
		for _, l := range q.classes[i].lines {
			q.cursors = append(q.cursors, cursor[T]{l.head, l.turn})
		}
		heap.Init(&q.cursors)
		for len(q.cursors) > 0 {
			first := &q.cursors[0]
			e := first.entry
			if first.entry, first.turn = e.next, first.turn+1; first.entry == nil {
				heap.Pop(&q.cursors)
			} else {
				heap.Fix(&q.cursors, 0)
			}
			if !yield(e) {
				return
			}
		}
	}
}

type cursor[T any] struct {
	entry *Entry[T]
	turn  uint64
}

// cursors is a heap of the next entry of each line.
type cursors[T any] []cursor[T]

func (c cursors[T]) Len() int      { return len(c) }
func (c cursors[T]) Swap(i, j int) { c[i], c[j] = c[j], c[i] }
func (c *cursors[T]) Push(x any)   { *c = append(*c, x.(cursor[T])) }

func (c cursors[T]) Less(i, j int) bool {
	if c[i].turn != c[j].turn {
		return c[i].turn < c[j].turn
	}
	return c[i].entry.Rank < c[j].entry.Rank
}

// Pop returns nothing, which spares an allocation that All has no use for.
func (c *cursors[T]) Pop() any {
	*c = (*c)[:len(*c)-1]
	return nil
}
