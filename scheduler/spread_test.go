package scheduler

import (
	"slices"
	"testing"
)

func TestFollowUpStaysWhenASharedPromptsFirstTokenIsLate(t *testing.T) {
	withFleet(t, 2, Options{}, func(f *fixture) {
		system, question := words("system", 8000), words("question", 50)
		f.serve(f.on(1, f.chat(system, "other")))
		f.start(f.on(0, f.chat(system, "late")))
		first := f.start(f.on(0, f.chat(system, question)))
		first.FirstToken()
		first.Release()
		f.wantEndpoint(f.start(f.chat(system, question, "answer", "next")), 0)
	})
}

func TestConversationsThatOpenAlikeSpreadOverAnIdleFleet(t *testing.T) {
	first := words("first", 1024)
	for name, turns := range map[string]func(i int) [][]string{
		"one turn":       func(int) [][]string { return [][]string{{"", first}} },
		"their own task": func(i int) [][]string { return [][]string{{"", first, words(i, 50)}} },
		"two turns":      func(i int) [][]string { return [][]string{{"", first}, {"", first, words(i, 50), "next"}} },
	} {
		withFleet(t, 4, Options{}, func(f *fixture) {
			counts := f.spread(16, func(i int) (last *attempt) {
				for _, messages := range turns(i) {
					last = f.serve(f.chat(messages...))
				}
				return last
			})
			if slices.Max(counts) > 7 {
				f.Errorf("%s: the spread is %v", name, counts)
			}
		})
	}
}
