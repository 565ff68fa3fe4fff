package e2e

import (
	"strings"
	"testing"

	"warmpath/benchmarks/cachetest"
	"warmpath/daemon/daemontest"
)

func TestOperatorsSeeThatTheCacheIsTooSmall(t *testing.T) {
	t.Parallel()
	d := cachetest.StartShortOfCache(t, daemontest.Build(t))
	if waiting, missing := d.Metric("warmpath_cache_wait_requests"), d.Metric("warmpath_cache_missing_tokens"); waiting != 1 || missing < 10_000 {
		t.Errorf("%v requests wait for %v tokens", waiting, missing)
	}
	request := d.WriteFile("request.json", cachetest.UncachedChat(-1).JSON())
	for _, args := range [][]string{{"status"}, {"explain", request}} {
		if output := d.Run(args...); !strings.Contains(output, "Waiting for room in a cache: 1. The endpoints need") {
			t.Errorf("%v gives\n%s", args, output)
		}
	}
	eventually(t, "the warning", func() bool { return strings.Contains(d.Log(), "conversations have outgrown the cache") })
}
