package openai

import (
	"strconv"
	"testing"
)

func FuzzShortcutsAgreeWithTheFullParsers(f *testing.F) {
	for _, seed := range []string{
		`0,`, `01,`, `00}`, `10}`, `,`, `}`, `1.5,`, `1e3}`, `-1,`, `12`, `007`, `999999999`, `9999999999999`, `true,`, `truest`, `fals`, `null`,
		`""`, `"`, `"a\"b"`, `"a\\"`, `"0123456789012345678901234567890"`, `"012345678901234567890123456789"`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		full := cursor{data: data}
		if n := shortValue(data); n > 0 && (!full.scan() || full.pos != n) {
			t.Errorf("%q: the shortcut takes %d bytes, and sonic %d", data, n, full.pos)
		}
		if len(data) > 0 && '0' <= data[0] && data[0] <= '9' {
			want, err := strconv.ParseFloat(string(data), 64)
			if got, ok := count(data); ok != (err == nil) || got != int(min(want, 1<<40)) {
				t.Errorf("%q counts as %d, %v", data, got, ok)
			}
		}
	})
}
