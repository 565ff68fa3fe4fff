package prefix

import (
	"bytes"
	"reflect"
	"strings"
	"testing"
)

func FuzzEncodedChains(f *testing.F) {
	var b Builder
	_, _ = b.WriteString(strings.Repeat("system ", 100))
	b.MarkAnchor()
	_, _ = b.WriteString(strings.Repeat("user ", 20_000))
	encoded := b.Chain().Append(nil)
	var decoded Chain
	if err := decoded.Decode(encoded); err != nil || !reflect.DeepEqual(&decoded, b.Chain()) {
		f.Fatalf("a chain did not survive encoding: %v", err)
	}
	f.Add(encoded)
	f.Add(encoded[:28])
	f.Add(make([]byte, 18))
	f.Fuzz(func(t *testing.T, data []byte) {
		var c Chain
		if c.Decode(data) == nil && (!bytes.Equal(c.Append(nil), data) || c.Tokens(c.Len(), 1000) > 1000) {
			t.Errorf("%x decodes to %+v", data, c)
		}
		c.Anchor()
		var tokens TokenChain
		if tokens.Decode(data) == nil && !bytes.Equal(tokens.Append(nil), data) {
			t.Errorf("%x decodes to %+v", data, tokens)
		}
	})
}
