package label

import "testing"

func TestPairKeepsAnyTextInsideItsQuotes(t *testing.T) {
	for value, want := range map[string]string{
		"Qwen/Qwen3-8B": `model="Qwen/Qwen3-8B"`,
		"a\"} 1\nb\\":   `model="a\"} 1\nb\\"`,
		"模型\t":          "model=\"模型\t\"",
		"a\xff\xfeb":    `model="a?b"`,
	} {
		if got := Pair("model", value); got != want {
			t.Errorf("%q gives %s, want %s", value, got, want)
		}
	}
}
