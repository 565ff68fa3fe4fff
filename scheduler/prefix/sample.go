package prefix

const (
	// SampleBytes is the spacing of a Sample's hashes. No block is longer, so each stretch ends in its own.
	SampleBytes = maxBlockBytes
	// MaxSampleHashes covers about a million tokens.
	MaxSampleHashes = 4096
)

// A Sample is a thinned copy of a chain, which outlives its builder.
type Sample struct {
	// Hashes[i] names the first block that ends at or past (i+1) × SampleBytes. Which block that is
	// depends only on the text up to it, so prompts share hashes as far as they share text.
	Hashes []uint64
	// Bytes is the length of the whole text.
	Bytes int
}

// Sample returns nil for an empty chain.
func (c *Chain) Sample() *Sample {
	if c.Len() == 0 {
		return nil
	}
	s := &Sample{Hashes: make([]uint64, 0, min(c.bytes/SampleBytes, MaxSampleHashes)), Bytes: c.bytes}
	for block, end := range c.ends {
		if n := len(s.Hashes); n < MaxSampleHashes && int(end) >= (n+1)*SampleBytes {
			s.Hashes = append(s.Hashes, c.hashes[block])
		}
	}
	return s
}
