package main

import (
	"strings"
	"testing"
)

func TestAblate(t *testing.T) {
	for args, want := range map[string]struct {
		status int
		text   string
	}{
		// No synthetic request has an adapter.
		"--terms adaptertokens --requests 50":        {0, "| AdapterTokens | 0 | 0 | 0 | 0 | 0 | 0 |\n"},
		"--terms AdapterTokens --requests 50 --json": {0, `"wait_seconds": 1,`},
		"--terms nothing":                            {2, "BatchTokens"},
		"--requests -1":                              {2, "--requests"},
		"--corpus " + t.TempDir():                    {1, "mooncake-conversation.jsonl"},
	} {
		var out strings.Builder
		if status := run(t.Context(), &env{&out, &out}, strings.Fields("ablate "+args)); status != want.status || !strings.Contains(out.String(), want.text) {
			t.Errorf("%s: status %d\n%s", args, status, &out)
		}
	}
}
