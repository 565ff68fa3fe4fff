package prefix

import (
	"encoding/binary"
	"hash/crc32"
	"slices"
	"strings"
	"testing"
)

// prompt is the chain of a distinct prompt of 1,000 tokens.
func prompt(seed int) *Chain { return chat(text(seed, 4000)) }

// small models a cache of 100 such prompts, in a table so roomy that no bucket overflows.
func small() *TextIndex {
	x := NewTextIndex(1 << 20)
	x.SetCapacity(100_000)
	return x
}

func fill(x *TextIndex, from, to int) {
	for seed := from; seed < to; seed++ {
		x.Record(prompt(seed), 1000, nil)
	}
}

func cached(x *TextIndex, seed int) bool {
	c := prompt(seed)
	return x.Match(c, 0) == c.Len()
}

func TestMatchStopsWherePromptsDiverge(t *testing.T) {
	x, system := NewTextIndex(1<<20), text(1, 8000)
	x.Record(chat(system, "one", "answer"), 2000, nil)
	shared := chat(system).Len()
	for want, c := range map[int]*Chain{shared: chat(system, "two"), shared + 2: chat(system, "one", "answer", "next"), 0: chat("x" + system)} {
		if got := x.Match(c, 3); got != want {
			t.Errorf("matched %d blocks, want %d", got, want)
		}
	}
	if x.Clear(); x.Match(chat(system), 0) != 0 || x.Match(nil, 5) != 0 {
		t.Error("a cleared index still matches")
	}
}

func TestBlocksAgeAsInAnLRUCache(t *testing.T) {
	x := small()
	fill(x, 0, 80)
	fill(x, 0, 10)
	for range 50 { // reuse, however heavy, evicts nothing
		fill(x, 70, 80)
	}
	if !cached(x, 10) {
		t.Fatal("reuse evicted a prompt from a cache with room")
	}
	fill(x, 80, 130)
	for seed := range 130 {
		if seed >= 38 && seed < 42 {
			continue // the edge, which epochs blur
		}
		if want := seed < 10 || seed >= 40; cached(x, seed) != want {
			t.Errorf("prompt %d: cached is %v", seed, !want)
		}
	}
}

func TestRecordReportsHowDeepAnEvictedPromptLay(t *testing.T) {
	x := small()
	fill(x, 0, 150)
	if reuse := x.Record(prompt(0), 1000, nil); reuse.FromTokens != 0 || reuse.ToTokens != 1000 || reuse.DepthTokens/1000 != 149 {
		t.Errorf("%+v, want all 1000 tokens at a depth of 149,000", reuse)
	}
}

func TestGrowingKeepsEntries(t *testing.T) {
	x := small()
	fill(x, 0, 150)
	before := x.MemoryBytes()
	if x.SetCapacity(4_000_000); x.MemoryBytes() <= before || !cached(x, 0) || !cached(x, 149) {
		t.Error("growing lost entries")
	}
}

func TestForksMarkWherePromptsPart(t *testing.T) {
	x := NewTextIndex(1 << 20)
	for i, question := range []string{"a", "b", "c", "d", "e"} {
		c := chat("system", question)
		if x.Record(c, 100, nil); x.Forks(c, 1) != min(i, 3) || x.Forks(c, 2) != 0 {
			t.Errorf("after %d prompts: %d and %d forks", i+1, x.Forks(c, 1), x.Forks(c, 2))
		}
	}
}

func TestMemoryIsFlatAfterAMillionPrompts(t *testing.T) {
	x := NewTextIndex(1 << 20)
	var b Builder
	var seed uint64
	allocations := testing.AllocsPerRun(1, func() {
		for range 500_000 { // AllocsPerRun warms up with a run of its own
			seed++
			b.Reset()
			_, _ = b.Write(binary.LittleEndian.AppendUint64(b.buf[:0], seed))
			x.Record(b.Chain(), 64, nil)
		}
	})
	if allocations > 0 || x.MemoryBytes() != 512<<10 || x.Match(b.Chain(), 0) != 1 {
		t.Errorf("%v allocations, a table of %d bytes, and the last prompt matches %d", allocations, x.MemoryBytes(), x.Match(b.Chain(), 0))
	}
}

func TestImportMergesAndKeepsAges(t *testing.T) {
	old, successor := small(), NewTextIndex(1<<20)
	fill(old, 0, 150)
	fill(successor, 500, 502)
	for range 2 {
		if err := successor.Import(old.Export()); err != nil {
			t.Fatal(err)
		}
	}
	if cached(successor, 20) || !cached(successor, 60) || !cached(successor, 149) || !cached(successor, 500) {
		t.Error("the import did not merge what was cached")
	}
	if fill(successor, 600, 630); cached(successor, 60) || !cached(successor, 100) {
		t.Error("imported prompts do not age from where they were")
	}
}

func sealed(body []byte) []byte {
	return binary.LittleEndian.AppendUint32(slices.Clone(body), crc32.ChecksumIEEE(body))
}

func TestImportNamesWhatIsWrong(t *testing.T) {
	old := small()
	fill(old, 0, 3)
	good := old.Export()
	with := func(offset int, b byte) []byte {
		data := slices.Clone(good)
		data[offset] = b
		return data
	}
	for _, c := range []struct {
		data []byte
		want string
	}{
		{nil, "not an affinity export"},
		{with(0, 'X'), "not an affinity export"},
		{with(8, 2), "version 2"},
		{good[:len(good)-8], "truncated or damaged"},
		{with(100, 0xff), "truncated or damaged"},
		{sealed(with(23, 1)[:len(good)-4]), "impossible cache size"},
	} {
		x := NewTextIndex(1 << 20)
		if err := x.Import(c.data); err == nil || !strings.Contains(err.Error(), c.want) || cached(x, 0) || x.Capacity() != 1<<20 {
			t.Errorf("error %v, want %q and no change", err, c.want)
		}
	}
}

func FuzzImport(f *testing.F) {
	old := small()
	fill(old, 0, 2)
	good := old.Export()
	f.Add(good[:len(good)-4])
	f.Add(good[:20])
	f.Fuzz(func(t *testing.T, body []byte) {
		x := small()
		_ = x.Import(sealed(body))
		if fill(x, 7, 8); !cached(x, 7) {
			t.Error("the index no longer works")
		}
	})
}
