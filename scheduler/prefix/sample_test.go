package prefix

import (
	"slices"
	"strings"
	"testing"
)

func TestSamplesShareHashesAsFarAsTheyShareText(t *testing.T) {
	sample := func(messages ...string) *Sample {
		var b Builder
		for _, message := range messages {
			_, _ = b.WriteString(message)
			b.EndMessage()
		}
		return b.Chain().Sample()
	}
	system, question := strings.Repeat("s", 70_001), strings.Repeat("q", 3_333)
	first, next, other := sample(system, question), sample(system, question, "a", question), sample(system, "x"+question)
	if first.Bytes != 73_334 || len(first.Hashes) != 71 || len(next.Hashes) != 74 {
		t.Fatalf("%d bytes gave %d hashes, and the next turn %d", first.Bytes, len(first.Hashes), len(next.Hashes))
	}
	if !slices.Equal(next.Hashes[:71], first.Hashes) {
		t.Error("the next turn does not extend the first")
	}
	if !slices.Equal(other.Hashes[:68], first.Hashes[:68]) || other.Hashes[68] == first.Hashes[68] {
		t.Error("another question should share the system prompt's 68 hashes, and no more")
	}
	if huge := sample(strings.Repeat("h", 5<<20)); len(huge.Hashes) != MaxSampleHashes || huge.Bytes != 5<<20 {
		t.Errorf("%d hashes for %d bytes", len(huge.Hashes), huge.Bytes)
	}
	if sample() != nil {
		t.Error("an empty prompt has a sample")
	}
}
