package replay

import (
	"reflect"
	"testing"
)

func TestHashingFromWhereTurnsPartGivesTheSameChain(t *testing.T) {
	trace, h := &Trace{BlockTokens: sessionBlockTokens}, new(hasher)
	c := &client{turns: []Turn{
		{Input: 9000, Runs: [][2]int{{0, 35}}},
		{Input: 20_000, Runs: [][2]int{{0, 78}}},
		{Input: 20_100, Runs: [][2]int{{0, 61}, {100, 18}}},
		{Input: 5120, Runs: [][2]int{{0, 20}}},
		{Input: 700, Runs: [][2]int{{0, 2}}},
		{Input: 3000, Runs: [][2]int{{0, 3}, {200, 8}}},
		{Input: 3000, Runs: [][2]int{{300, 11}}},
	}}
	for ; len(c.turns) > 0; c.turns = c.turns[1:] {
		r := c.request()
		if got, want := h.hash(trace, r), new(hasher).hash(trace, r); !reflect.DeepEqual(got, want) {
			t.Errorf("%+v: got %+v, want %+v", c.turns[0], got, want)
		}
	}
}
