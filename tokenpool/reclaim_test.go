package tokenpool

import "testing"

func TestMemoryIsReturnedOnceAfterASurgeOrAClosedTokenizer(t *testing.T) {
	var r reclaimer
	for _, tick := range []struct {
		what            string
		backlog, closed int
		want            bool
	}{
		{"a small request", surgeBytes - 1, 0, false},
		{"idle after it", 0, 0, false},
		{"a surge", 16 * surgeBytes, 0, false},
		{"half of it left", 8 * surgeBytes, 0, false},
		{"a quarter of it left", 4 * surgeBytes, 0, true},
		{"steady traffic", 4 * surgeBytes, 0, false},
		{"a tokenizer closed under traffic", 4 * surgeBytes, 1, true},
		{"steady again", 4 * surgeBytes, 1, false},
		{"idle", 0, 1, true},
		{"still idle", 0, 1, false},
	} {
		if got := r.due(tick.backlog, tick.closed); got != tick.want {
			t.Errorf("%s: due is %t, want %t", tick.what, got, tick.want)
		}
	}
}
