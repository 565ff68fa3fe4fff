// Package prefix hashes prompts into chains and remembers which chains an engine has cached.
package prefix

import (
	"math/bits"
	"unsafe"

	"github.com/zeebo/xxh3"
)

const (
	maxBlockBytes = 1024
	// maxBlocks bounds a chain. It covers about 16 MB of text; what follows earns no affinity.
	maxBlocks = 16384
	// defaultAnchorBytes is how much of a prompt without messages names its conversation.
	defaultAnchorBytes = 4096
)

// blockBytes is the size of the block that starts at offset. Short prompts need fine blocks to be
// told apart; long ones need few blocks to stay cheap.
func blockBytes(offset int) int {
	switch {
	case offset < 2<<10:
		return 128
	case offset < 16<<10:
		return 256
	case offset < 64<<10:
		return 512
	default:
		return maxBlockBytes
	}
}

// Mix folds two hashes into one. It has no seed, so every balancer computes the same value.
func Mix(a, b uint64) uint64 {
	hi, lo := bits.Mul64(a^0x9e3779b97f4a7c15, 0xd6e8feb86659fd93)
	hi, lo = bits.Mul64(hi^lo^b, 0xa0761d6478bd642f)
	return hi ^ lo
}

// A Chain is a prompt cut into blocks, each named by a hash of everything up to its end. Two prompts
// share a block exactly when they share that prefix. A nil Chain is an empty one.
type Chain struct {
	hashes       []uint64
	ends         []uint32 // offset just past each block
	bytes        int
	anchorBlocks int // blocks up to the end of the first user message; 0 when unmarked
}

// Len is the number of blocks.
func (c *Chain) Len() int {
	if c == nil {
		return 0
	}
	return len(c.hashes)
}

// Bytes is the length of the text.
func (c *Chain) Bytes() int {
	if c == nil {
		return 0
	}
	return c.bytes
}

// Hash names the text up to the end of a block.
func (c *Chain) Hash(block int) uint64 { return c.hashes[block] }

// Sum is a hash of the whole text.
func (c *Chain) Sum() uint64 {
	if c.Len() == 0 {
		return 0
	}
	return c.hashes[len(c.hashes)-1]
}

// Anchor names the conversation: a hash of the prompt up to the end of its first user message, or of
// its first 4 KB when none was marked. Every turn of a conversation has the same anchor.
func (c *Chain) Anchor() uint64 {
	if c.Len() == 0 {
		return 0
	}
	if c.anchorBlocks > 0 {
		return c.hashes[c.anchorBlocks-1]
	}
	last := 0
	for last+1 < len(c.ends) && c.ends[last] < defaultAnchorBytes {
		last++
	}
	return c.hashes[last]
}

// AnchorBlocks is the number of blocks up to the marked anchor, or zero when none was marked.
func (c *Chain) AnchorBlocks() int {
	if c == nil {
		return 0
	}
	return c.anchorBlocks
}

// Tokens estimates how many of a prompt's promptTokens lie in its first blocks.
func (c *Chain) Tokens(blocks, promptTokens int) int {
	if blocks == 0 {
		return 0
	}
	return int(float64(c.ends[blocks-1]) / float64(c.bytes) * float64(promptTokens))
}

// A Builder turns a request's canonical text into a Chain. The zero value is ready, and a reused one
// does not allocate. How the text is split across writes makes no difference.
type Builder struct {
	chain   Chain
	hashed  int // bytes in finished blocks
	pending int // bytes waiting in buf
	buf     [maxBlockBytes]byte
}

// Reset starts a new chain, and invalidates the one returned before.
func (b *Builder) Reset() {
	b.chain = Chain{hashes: b.chain.hashes[:0], ends: b.chain.ends[:0]}
	b.hashed, b.pending = 0, 0
}

// Write adds text. It never fails.
func (b *Builder) Write(p []byte) (int, error) {
	written := len(p)
	b.chain.bytes += written
	for len(p) > 0 && len(b.chain.hashes) < maxBlocks {
		size := blockBytes(b.hashed)
		if b.pending == 0 && len(p) >= size {
			b.addBlock(p[:size])
			p = p[size:]
			continue
		}
		n := copy(b.buf[b.pending:size], p)
		b.pending += n
		p = p[n:]
		if b.pending == size {
			b.EndMessage()
		}
	}
	return written, nil
}

// WriteString adds text. It never fails.
func (b *Builder) WriteString(s string) (int, error) {
	return b.Write(unsafe.Slice(unsafe.StringData(s), len(s)))
}

// WriteByte adds one byte of text. It never fails.
func (b *Builder) WriteByte(c byte) error {
	if len(b.chain.hashes) < maxBlocks {
		b.buf[b.pending] = c
		if b.pending++; b.pending == blockBytes(b.hashed) {
			b.EndMessage()
		}
	}
	b.chain.bytes++
	return nil
}

// EndMessage ends the current block, so that the next turn matches this one to its last byte,
// however short its messages are.
func (b *Builder) EndMessage() {
	if b.pending > 0 {
		b.addBlock(b.buf[:b.pending])
		b.pending = 0
	}
}

// MarkAnchor ends the first user message. Only the first call after Reset sets the anchor.
func (b *Builder) MarkAnchor() {
	b.EndMessage()
	if b.chain.anchorBlocks == 0 {
		b.chain.anchorBlocks = len(b.chain.hashes)
	}
}

// Chain ends the text and returns its chain, which is valid until the builder is next used.
func (b *Builder) Chain() *Chain {
	b.EndMessage()
	return &b.chain
}

func (b *Builder) addBlock(text []byte) {
	b.hashed += len(text)
	b.chain.hashes = append(b.chain.hashes, Mix(b.chain.Sum(), xxh3.Hash(text)))
	b.chain.ends = append(b.chain.ends, uint32(b.hashed))
}
