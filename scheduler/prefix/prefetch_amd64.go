package prefix

// prefetch starts to bring a bucket into the processor's cache, and doesn't wait for it as a load would.
//
//go:noescape
func prefetch(b *bucket)
