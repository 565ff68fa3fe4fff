// Package admission orders the requests that wait for room, and decides which of them to refuse.
package admission

import (
	"errors"
	"fmt"
	"time"
)

// A Priority is a class of service. A waiting request of a higher class always goes first.
type Priority int8

// The classes. The zero value is Normal.
const (
	Low Priority = iota - 1
	Normal
	High
)

var priorityNames = [...]string{"low", "normal", "high"}

// class numbers the priorities from zero, lowest first. Values out of range count as the nearest class.
func (p Priority) class() int { return int(min(max(p, Low), High) - Low) }

func (p Priority) String() string { return priorityNames[p.class()] }

// ParsePriority reads a class by its name. The empty string is Normal.
func ParsePriority(name string) (Priority, error) {
	for class, known := range priorityNames {
		if name == known {
			return Low + Priority(class), nil
		}
	}
	if name == "" {
		return Normal, nil
	}
	return Normal, fmt.Errorf("unknown priority %q: use low, normal or high", name)
}

// The causes of a Refusal.
var (
	ErrQueueFull    = errors.New("every endpoint is at its limit and the queue is full")
	ErrQueueTimeout = errors.New("no endpoint had room before the queue timeout")
	ErrOverloaded   = errors.New("the engines are overloaded, and the wait is longer than clients have been willing to bear")
)

const maxRetryAfter = time.Minute

// A Refusal turns a request away for lack of room.
type Refusal struct {
	Cause      error         // one of the above
	RetryAfter time.Duration // whole seconds, from 1 to 60
}

// Refuse returns a Refusal that advises a retry once the expected wait has passed.
func Refuse(cause error, expectedWait time.Duration) *Refusal {
	wait := min(max(expectedWait, time.Second), maxRetryAfter)
	return &Refusal{Cause: cause, RetryAfter: (wait + time.Second - 1).Truncate(time.Second)}
}

func (r *Refusal) Error() string { return r.Cause.Error() }

func (r *Refusal) Unwrap() error { return r.Cause }
