package scheduler

import (
	"cmp"
	"slices"
	"testing"
)

func TestConversationNameDecidesOnlyNearTies(t *testing.T) {
	withFleet(t, 4, Options{}, func(f *fixture) {
		named := func(name uint64, messages ...string) *Request {
			req := f.chat(messages...)
			req.Conversation = name
			return req
		}
		home := f.serve(named(7, "", words("first", 50))).Index
		f.wantEndpoint(f.serve(named(7, "", words("unrelated", 50))), home)

		other, long := (home+1)%4, words("long", 8000)
		f.serve(f.on(other, f.chat("", long)))
		a := f.serve(named(7, "", long, "answer", "next"))
		if a.Index != other || a.Affinity != AffinityText {
			t.Errorf("placed on %d by %v, but %d has the prompt", a.Index, a.Affinity, other)
		}
	})
}

func TestBalancersAgreeOnNamedConversationsThatOpenAlike(t *testing.T) {
	var homes [2][]int
	for balancer := range homes {
		withFleet(t, 4, Options{Balancers: 2}, func(f *fixture) {
			for i := range 40 {
				turns := []string{words("system", 2000), words("repository", 50), words(i, 50), "answer", "next"}
				req := f.chat(turns[:3+2*balancer]...)
				req.Conversation = uint64(i + 1)
				homes[balancer] = append(homes[balancer], f.serve(req).Index)
			}
		})
	}
	if !slices.Equal(homes[0], homes[1]) || len(slices.Compact(slices.Sorted(slices.Values(homes[0])))) != 4 {
		t.Errorf("conversations went to\n%v and\n%v", homes[0], homes[1])
	}
}

func TestSharedNameDoesNotHerdWithPeers(t *testing.T) {
	withFleet(t, 4, Options{Balancers: 2}, func(f *fixture) {
		counts := f.spread(80, func(i int) *attempt {
			req := f.chat(words("system", 2000), words("example", 50), "answer", words(i, 50))
			req.Conversation, req.SharedName = 7, true
			return f.serve(req)
		})
		if slices.Min(counts) < 8 {
			t.Errorf("the spread is %v", counts)
		}
	})
}

func TestNamedConversationsWithOneOpeningSpreadAndStay(t *testing.T) {
	// Each round's names hash to other homes.
	for round := range 20 {
		withFleet(t, 3, Options{}, func(f *fixture) {
			counts := f.spread(12, func(i int) (first *attempt) {
				turns := []string{words("system", 9000), words("repository", 100), words("task", 10)}
				for turn := range 4 {
					req := f.chat(turns...)
					req.Conversation, req.SharedName = uint64(100*round+i+1), round%2 == 0
					a := f.serve(req)
					first = cmp.Or(first, a)
					f.wantEndpoint(a, first.Index)
					turns = append(turns, words([]int{i, turn}, 60))
				}
				return first
			})
			if slices.Min(counts) == 0 || slices.Max(counts) > 8 {
				t.Errorf("the spread is %v", counts)
			}
		})
	}
}
