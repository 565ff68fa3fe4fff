//go:build !amd64

package prefix

func prefetch(b *bucket) { b[0].Load() }
