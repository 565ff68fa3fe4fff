package prefix

import "github.com/zeebo/xxh3"

// StrideTokens is the granularity of the token index, whatever block size an engine uses.
const StrideTokens = 64

// Within a stride, the token hash is a sum of ids times fixed weights. An engine's events can therefore
// extend it by any number of tokens from one word of state, and a request can sum two ids per multiply.
var pairWeights = func() (weights [StrideTokens / 2]uint64) {
	for i := range weights {
		weights[i] = Mix(uint64(i), StrideTokens) | 1
	}
	return weights
}()

func tokenRoot(adapter, salt string) uint64 {
	return Mix(xxh3.HashString(adapter), xxh3.HashString(salt))
}

// addToken adds the id at a position in the prompt to its stride's sum.
func addToken(sum uint64, position int, id uint32) uint64 {
	return sum + uint64(id)<<(position%2*32)*pairWeights[position%StrideTokens/2]
}

func endStride(sum uint64) uint64 { return Mix(sum, 0) }

// A TokenChain names each whole stride of a prompt's token ids. The zero value is empty.
type TokenChain struct{ hashes []uint64 }

// Set replaces the chain, reusing its memory.
func (c *TokenChain) Set(ids []uint32, adapter, salt string) {
	c.hashes = c.hashes[:0]
	hash := tokenRoot(adapter, salt)
	for ; len(ids) >= StrideTokens && len(c.hashes) < maxBlocks; ids = ids[StrideTokens:] {
		stride := (*[StrideTokens]uint32)(ids)
		var sum uint64
		for i := 0; i < StrideTokens/2; i += 4 {
			t, w := (*[8]uint32)(stride[2*i:]), (*[4]uint64)(pairWeights[i:])
			sum += (uint64(t[0])|uint64(t[1])<<32)*w[0] + (uint64(t[2])|uint64(t[3])<<32)*w[1] +
				(uint64(t[4])|uint64(t[5])<<32)*w[2] + (uint64(t[6])|uint64(t[7])<<32)*w[3]
		}
		hash = endStride(hash + sum)
		c.hashes = append(c.hashes, hash)
	}
}

// Len is the number of strides.
func (c *TokenChain) Len() int { return len(c.hashes) }
