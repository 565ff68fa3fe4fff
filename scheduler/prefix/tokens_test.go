package prefix

import (
	"errors"
	"math/rand/v2"
	"testing"
)

func ids(seed, n int) []uint32 {
	random, list := rand.New(rand.NewPCG(uint64(seed), 0)), make([]uint32, n)
	for i := range list {
		list[i] = random.Uint32N(150_000)
	}
	return list
}

func names(first, n int) []uint64 {
	list := make([]uint64, n)
	for i := range list {
		list[i] = uint64(first + i)
	}
	return list
}

func mustStore(t *testing.T, x *TokenIndex, s Stored) {
	t.Helper()
	if err := x.Store(s); err != nil {
		t.Fatal(err)
	}
}

func wantMatch(t *testing.T, x *TokenIndex, prompt []uint32, adapter, salt string, gpuTokens, anyTokens int) {
	t.Helper()
	var c TokenChain
	c.Set(prompt, adapter, salt)
	if gpu, anyTier := x.Match(&c, 2); gpu != gpuTokens/StrideTokens || anyTier != anyTokens/StrideTokens {
		t.Errorf("matched %d tokens on the GPU and %d in all, want %d and %d", gpu*StrideTokens, anyTier*StrideTokens, gpuTokens, anyTokens)
	}
}

func TestAnyBlockSizeGivesTheSameMatch(t *testing.T) {
	for _, size := range []int{1, 16, 63, 64, 528} {
		var x TokenIndex
		blocks := 3000 / size
		prompt, head := ids(1, 4000), blocks/3
		mustStore(t, &x, Stored{Hashes: names(0, head), Tokens: prompt[:head*size], BlockSize: size})
		mustStore(t, &x, Stored{Hashes: names(head, blocks-head), Parent: uint64(head - 1), HasParent: true, Tokens: prompt[head*size : blocks*size], BlockSize: size})
		wantMatch(t, &x, prompt, "", "", blocks*size, blocks*size)

		prompt[701]++
		wantMatch(t, &x, prompt, "", "", 701, 701)
		prompt[701]--
		x.Remove(names(head, blocks-head), TierGPU)
		wantMatch(t, &x, prompt, "", "", head*size, head*size)
		if x.Remove(names(0, head), TierGPU); x.Blocks() != 0 || x.tiers[TierGPU].nStrides != 0 || len(x.tiers[TierGPU].strides) != 0 {
			t.Errorf("block size %d: entries outlive their blocks", size)
		}
	}
}

func TestAdapterSaltAndMediaSeparateCaches(t *testing.T) {
	var x TokenIndex
	prompt := ids(1, 640)
	mustStore(t, &x, Stored{Hashes: names(0, 10), Tokens: prompt, BlockSize: 64, Adapter: "sql", Salt: "a"})
	wantMatch(t, &x, prompt, "sql", "a", 640, 640)
	wantMatch(t, &x, prompt, "sql", "b", 0, 0)
	wantMatch(t, &x, prompt, "a", "sql", 0, 0)
	wantMatch(t, &x, prompt, "", "", 0, 0)
	mustStore(t, &x, Stored{Hashes: names(100, 10), Tokens: prompt, BlockSize: 64, Media: []uint64{0, 0, 77}})
	wantMatch(t, &x, prompt, "", "", 128, 128)
}

func TestTiersAndRepeatsAreCountedApart(t *testing.T) {
	var x TokenIndex
	prompt := ids(1, 640)
	for range 2 {
		mustStore(t, &x, Stored{Hashes: names(0, 10), Tokens: prompt, BlockSize: 64})
	}
	mustStore(t, &x, Stored{Hashes: names(0, 8), Tier: TierOffload})
	x.Remove(names(3, 7), TierGPU)
	wantMatch(t, &x, prompt, "", "", 640, 640)
	x.Remove(names(3, 7), TierGPU)
	wantMatch(t, &x, prompt, "", "", 192, 512)
	x.Remove(names(0, 8), TierOffload)
	wantMatch(t, &x, prompt, "", "", 192, 192)
	x.Clear()
	wantMatch(t, &x, prompt, "", "", 0, 0)
}

func TestTiersMayCutAPromptDifferently(t *testing.T) {
	// A store may name a chunk as the GPU names its last block, or otherwise.
	for _, chunks := range [][]uint64{{15, 31}, {100, 101}} {
		var x TokenIndex
		prompt := ids(1, 512)
		mustStore(t, &x, Stored{Hashes: names(0, 32), Tokens: prompt, BlockSize: 16})
		mustStore(t, &x, Stored{Hashes: chunks, Tokens: prompt, BlockSize: 256, Tier: TierOffload})
		wantMatch(t, &x, prompt, "", "", 512, 512)
		x.Remove(names(0, 32), TierGPU)
		wantMatch(t, &x, prompt, "", "", 0, 512)
	}
}

func TestOffloadedBlocksKeepTheAdapterThatTheGPUNamed(t *testing.T) {
	var x TokenIndex
	prompt := ids(1, 640)
	mustStore(t, &x, Stored{Hashes: names(0, 10), Tokens: prompt, BlockSize: 64, Adapter: "sql"})
	mustStore(t, &x, Stored{Hashes: names(0, 10), Tokens: prompt, BlockSize: 64, Tier: TierOffload})
	x.Remove(names(0, 10), TierGPU)
	wantMatch(t, &x, prompt, "sql", "", 0, 640)
	wantMatch(t, &x, prompt, "", "", 0, 0)
}

func TestOffloadTierForgetsItsOldestAndLeavesTheGPUAlone(t *testing.T) {
	const tokens = 64 * StrideTokens
	var x TokenIndex
	x.Follow(true)
	offload := func(seed int) {
		mustStore(t, &x, Stored{Hashes: names(seed, 1), Tokens: ids(seed, tokens), BlockSize: tokens, Tier: TierOffload})
	}
	mustStore(t, &x, Stored{Hashes: names(1, 1), Tokens: ids(1, tokens), BlockSize: tokens})
	for _, seed := range []int{1, 2, 3, 2} {
		offload(seed)
	}
	// This stands for the 33 million tokens that fill the tier.
	x.tiers[TierOffload].nStrides = maxStrides
	offload(4)
	offload(5)
	mustStore(t, &x, Stored{Hashes: names(6, 1), Tokens: ids(6, tokens), BlockSize: tokens})
	for seed, want := range map[int][2]int{1: {tokens, tokens}, 2: {0, tokens}, 3: {0, 0}, 4: {0, tokens}, 5: {0, tokens}, 6: {tokens, tokens}} {
		wantMatch(t, &x, ids(seed, tokens), "", "", want[0], want[1])
	}
	x.Remove(names(3, 1), TierOffload)
	if x.Coverage() != CoverageComplete {
		t.Error("the removal of a forgotten block was taken for a lost event")
	}
}

func TestAgeQueueStaysSmall(t *testing.T) {
	var q ageQueue
	for i := range uint64(1000) {
		q.touch(i % 10)
	}
	if name, _ := q.oldest(); name != 0 || cap(q.entries) > 64 {
		t.Errorf("the oldest is %d, with room for %d entries", name, cap(q.entries))
	}
}

func TestCoverageIsPartialUntilTheCacheTurnsOver(t *testing.T) {
	var x TokenIndex
	x.Follow(true)
	err := x.Store(Stored{Hashes: names(5, 1), Parent: 4, HasParent: true, Tokens: ids(1, 16), BlockSize: 16})
	if !errors.Is(err, ErrUnknownParent) || x.Coverage() != CoveragePartial {
		t.Fatalf("error %v and coverage %v", err, x.Coverage())
	}
	mustStore(t, &x, Stored{Hashes: names(10, 10), Tokens: ids(1, 160), BlockSize: 16})
	if x.Remove(names(18, 2), TierGPU); x.Coverage() != CoveragePartial {
		t.Error("complete too soon")
	}
	if x.Remove(names(12, 6), TierGPU); x.Coverage() != CoverageComplete {
		t.Error("never complete")
	}
	if x.Unfollow(); x.Coverage() != CoverageNone {
		t.Error("still trusted without events")
	}
}

func TestTableGrowsUnderAReader(t *testing.T) {
	var x TokenIndex
	first := ids(0, 6400)
	mustStore(t, &x, Stored{Hashes: names(0, 100), Tokens: first, BlockSize: 64})
	done := make(chan struct{})
	go func() {
		defer close(done)
		for x.Blocks() < 10_000 {
			wantMatch(t, &x, first, "", "", 6400, 6400)
		}
	}()
	for seed := 1; seed < 100; seed++ {
		mustStore(t, &x, Stored{Hashes: names(100*seed, 100), Tokens: ids(seed, 6400), BlockSize: 64})
	}
	<-done
	for seed := range 100 {
		wantMatch(t, &x, ids(seed, 6400), "", "", 6400, 6400)
	}
}

// FuzzFeed plays arbitrary events, five bytes each, and checks that the books balance.
func FuzzFeed(f *testing.F) {
	f.Add([]byte{0, 1, 8, 16, 0, 2, 9, 4, 16, 8, 4, 1, 8, 0, 0, 1, 1, 3, 0, 0, 0, 1, 3, 255, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		var x TokenIndex
		for ; len(script) >= 5; script = script[5:] {
			kind, hashes, size := script[0], names(int(script[1]), int(script[2]%16)), int(int8(script[3]))
			if kind&4 != 0 {
				x.Remove(hashes, Tier(kind&1))
				continue
			}
			tokens := ids(int(kind), max(size*len(hashes), 0)+int(kind>>7))
			_ = x.Store(Stored{Hashes: hashes, Parent: uint64(script[4]), HasParent: kind&2 != 0, Tokens: tokens, BlockSize: size, Tier: Tier(kind & 1)})
		}
		for _, tier := range x.tiers {
			strides := 0
			for name := range tier.blocks {
				strides += len(tier.strides[name])
			}
			if strides != tier.nStrides {
				t.Errorf("%d strides in blocks, and %d counted", strides, tier.nStrides)
			}
		}
		if aged, offloaded := len(x.offloadAges.latest), len(x.tiers[TierOffload].blocks); aged != offloaded {
			t.Errorf("%d blocks are offloaded, and %d have an age", offloaded, aged)
		}
	})
}
