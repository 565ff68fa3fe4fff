//go:build !amd64

package openai

func skipPlain(p []byte, lowest byte) int { return skipPlainWords(p, lowest) }
