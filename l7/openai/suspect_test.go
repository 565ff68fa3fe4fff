package openai

import (
	"bytes"
	"strings"
	"testing"
)

func FuzzSkippingPassesNoSuspect(f *testing.F) {
	for _, suspect := range []string{"", "\x00", "\x1f", "\n", `\u`, `\`, `\\x`, "\\\xee"} {
		for at := range 70 {
			f.Add([]byte(strings.Repeat(`é \n\"\t`, 10)[:at] + suspect + strings.Repeat("\x7f\xff ", at%2*20)))
		}
	}
	f.Fuzz(func(t *testing.T, p []byte) {
		for _, lowest := range []byte{0, ' '} {
			want := 0
			for ; want < len(p) && p[want] >= lowest; want++ {
				if p[want] == '\\' && (want+1 == len(p) || !bytes.Contains([]byte(`nt"\`), p[want+1:want+2])) {
					break
				}
			}
			if got, words := nextSuspect(p, lowest), skipPlainWords(p, lowest); got != want || words > want {
				t.Errorf("below %d: got %d, and %d by words; want %d", lowest, got, words, want)
			}
		}
	})
}
