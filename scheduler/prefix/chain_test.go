package prefix

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// text returns size bytes that differ from the first for every seed.
func text(seed, size int) string {
	data := make([]byte, size)
	var key [32]byte
	key[0], key[1], key[2] = byte(seed), byte(seed>>8), byte(seed>>16)
	_, _ = rand.NewChaCha8(key).Read(data)
	return string(data)
}

// chat hashes a system message, a first user message, and any more.
func chat(messages ...string) *Chain {
	b := new(Builder)
	for i, message := range messages {
		_, _ = b.WriteString(message)
		if b.EndMessage(); i == 1 {
			b.MarkAnchor()
		}
	}
	return b.Chain()
}

func FuzzSplitsDoNotChangeTheChain(f *testing.F) {
	f.Add([]byte("short"), uint64(1))
	f.Add([]byte(text(1, 70_000)), uint64(2))
	f.Fuzz(func(t *testing.T, data []byte, seed uint64) {
		whole, random := chat(string(data)), rand.New(rand.NewPCG(seed, 0))
		var b Builder
		_, _ = b.WriteString("left over")
		b.Reset()
		for rest := data; len(rest) > 0; {
			n := min(1+random.IntN(1<<random.IntN(12)), len(rest))
			if n == 1 {
				_ = b.WriteByte(rest[0])
			} else {
				_, _ = b.Write(rest[:n])
			}
			rest = rest[n:]
		}
		if split := b.Chain(); !slices.Equal(split.hashes, whole.hashes) || !slices.Equal(split.ends, whole.ends) || split.Bytes() != len(data) {
			t.Error("the chains differ")
		}
	})
}

func TestNextTurnExtendsTheChainAndKeepsTheAnchor(t *testing.T) {
	system := text(1, 8000)
	first, second, other := chat(system, "hi"), chat(system, "hi", "hello", "more"), chat(system, "ho")
	if !slices.Equal(second.hashes[:first.Len()], first.hashes) || second.Anchor() != first.Anchor() {
		t.Error("the second turn does not extend the first")
	}
	if other.Anchor() == first.Anchor() {
		t.Error("two conversations with one system prompt share an anchor")
	}
	if a, b := chat(text(2, 5000)), chat(text(2, 9000)); a.Anchor() != b.Anchor() {
		t.Error("a growing completion changed its anchor")
	}
}

// Balancers of different builds must agree, and exports must stay readable.
func TestHashesAreFixed(t *testing.T) {
	if got := chat(strings.Repeat("system ", 20_000), "question").Sum(); got != 0x23090398c2774bd6 {
		t.Errorf("the hash is %#x; if that is meant, change exportVersion too", got)
	}
}

func TestChainIsBounded(t *testing.T) {
	var b Builder
	for range 3 * maxBlocks {
		_ = b.WriteByte('a')
		_, _ = b.WriteString("b")
		b.EndMessage()
	}
	if c := b.Chain(); c.Len() != maxBlocks || c.Tokens(c.Len(), 3000) != 1000 {
		t.Errorf("%d blocks that hold %d of 3000 tokens", c.Len(), c.Tokens(c.Len(), 3000))
	}
}

func TestLongestPrefixIsRightWhateverTheGuess(t *testing.T) {
	for n := range 12 {
		for want := 0; want <= n; want++ {
			for guess := range 14 {
				probes := 0
				got := longestPrefix(n, guess, func(block int) bool { probes++; return block < want })
				if got != want || guess == want && probes > 2 {
					t.Errorf("n %d, guess %d: got %d in %d probes, want %d", n, guess, got, probes, want)
				}
			}
		}
	}
}

func benchmarkChain(b *testing.B, size int) {
	prompt := text(1, size)
	var builder Builder
	b.SetBytes(int64(size))
	for b.Loop() {
		builder.Reset()
		_, _ = builder.WriteString(prompt)
		builder.Chain()
	}
}

func BenchmarkChain2KB(b *testing.B)   { benchmarkChain(b, 2<<10) }
func BenchmarkChain100KB(b *testing.B) { benchmarkChain(b, 100<<10) }
