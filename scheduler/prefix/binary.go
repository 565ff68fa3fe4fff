package prefix

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"
)

// An encoded Chain is its length in bytes and its anchor as 32-bit words, and then each block's 64-bit
// hash and 16-bit size. An encoded TokenChain is its hashes. All are little-endian, and hold no text.
const (
	chainHeadBytes = 8
	chainItemBytes = 10

	// MaxEncodedBytes bounds either encoding.
	MaxEncodedBytes = chainHeadBytes + maxBlocks*chainItemBytes
)

var errMalformed = errors.New("malformed chain of block hashes")

// Append encodes the chain for another balancer. An empty chain adds nothing.
func (c *Chain) Append(out []byte) []byte {
	if c.Len() == 0 {
		return out
	}
	le, start := binary.LittleEndian, uint32(0)
	out = slices.Grow(out, chainHeadBytes+len(c.hashes)*chainItemBytes)
	out = le.AppendUint32(le.AppendUint32(out, uint32(min(c.bytes, math.MaxInt32))), uint32(c.anchorBlocks))
	for i, hash := range c.hashes {
		out = le.AppendUint16(le.AppendUint64(out, hash), uint16(c.ends[i]-start))
		start = c.ends[i]
	}
	return out
}

// Decode replaces the chain with one that Append wrote, reusing its memory. After an error it is empty.
func (c *Chain) Decode(data []byte) error {
	*c = Chain{hashes: c.hashes[:0], ends: c.ends[:0]}
	if len(data) == 0 {
		return nil
	}
	if len(data) <= chainHeadBytes || len(data) > MaxEncodedBytes || (len(data)-chainHeadBytes)%chainItemBytes != 0 {
		return errMalformed
	}
	le, blocks := binary.LittleEndian, (len(data)-chainHeadBytes)/chainItemBytes
	bytes, anchor, end := le.Uint32(data), le.Uint32(data[4:]), uint32(0)
	hashes, ends := slices.Grow(c.hashes, blocks)[:blocks], slices.Grow(c.ends, blocks)[:blocks]
	for i := range hashes {
		item := (*[chainItemBytes]byte)(data[chainHeadBytes+i*chainItemBytes:])
		size := uint32(le.Uint16(item[8:]))
		if size == 0 || size > maxBlockBytes {
			return errMalformed
		}
		end += size
		hashes[i], ends[i] = le.Uint64(item[:]), end
	}
	if end > bytes || bytes > math.MaxInt32 || anchor > uint32(blocks) {
		return errMalformed
	}
	*c = Chain{hashes: hashes, ends: ends, bytes: int(bytes), anchorBlocks: int(anchor)}
	return nil
}

// Append encodes the chain for another balancer.
func (c *TokenChain) Append(out []byte) []byte {
	out = slices.Grow(out, 8*len(c.hashes))
	for _, hash := range c.hashes {
		out = binary.LittleEndian.AppendUint64(out, hash)
	}
	return out
}

// Decode replaces the chain with one that Append wrote, reusing its memory. After an error it is empty.
func (c *TokenChain) Decode(data []byte) error {
	c.hashes = c.hashes[:0]
	if len(data)%8 != 0 || len(data) > 8*maxBlocks {
		return errMalformed
	}
	c.hashes = slices.Grow(c.hashes, len(data)/8)[:len(data)/8]
	for i := range c.hashes {
		c.hashes[i] = binary.LittleEndian.Uint64(data[8*i:])
	}
	return nil
}

// Copy replaces the chain with another, reusing its memory.
func (c *TokenChain) Copy(from *TokenChain) { c.hashes = append(c.hashes[:0], from.hashes...) }
