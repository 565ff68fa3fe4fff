package prefix

import "slices"

// Rewind forgets the text after the given offset, so that a prompt which shares a start with the last
// need not be hashed again. It returns the offset that it went back to: the last block's end up to there.
func (b *Builder) Rewind(offset int) int {
	c := &b.chain
	blocks, _ := slices.BinarySearch(c.ends, uint32(offset)+1)
	c.hashes, c.ends, c.bytes = c.hashes[:blocks], c.ends[:blocks], 0
	if blocks > 0 {
		c.bytes = int(c.ends[blocks-1])
	}
	if c.anchorBlocks > blocks {
		c.anchorBlocks = 0
	}
	b.hashed, b.pending = c.bytes, 0
	return c.bytes
}
