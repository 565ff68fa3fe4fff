package rawio

import "github.com/bytedance/gopkg/lang/mcache"

// Nearly all heads fit in scratchBytes. A larger buffer is kept for the next head up to maxScratchBytes.
const scratchBytes, maxScratchBytes = 512, 4 << 10

// Scratch returns an empty buffer in which to write a head: old, if that is of a useful size.
func Scratch(old []byte) []byte {
	if cap(old) < scratchBytes || cap(old) > maxScratchBytes {
		return mcache.Malloc(0, scratchBytes)
	}
	return old[:0]
}

// Recycle gives a buffer to a later Scratch, and clears it. Nothing else may point into it.
func Recycle(buffer *[]byte) {
	if cap(*buffer) == scratchBytes {
		mcache.Free(*buffer)
	}
	*buffer = nil
}
