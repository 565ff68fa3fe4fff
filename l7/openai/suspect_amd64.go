package openai

import "golang.org/x/sys/cpu"

func skipPlain(p []byte, lowest byte) int {
	if cpu.X86.HasAVX2 {
		return skipPlainAVX2(p, lowest)
	}
	return skipPlainWords(p, lowest)
}

//go:noescape
func skipPlainAVX2(p []byte, lowest byte) int
