package record

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"sort"
	"sync"

	"warmpath/guards/quota"
	"warmpath/l7/label"
)

const (
	// Past maxUsageSeries pairs of a tenant and a model, further models are counted together as otherModels.
	maxUsageSeries = 4096
	otherModels    = "(other)"
)

var (
	ttftBounds = [...]float64{0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60}
	limitNames = [...]string{quota.OpenRequests: "max_requests", quota.RequestsPerMinute: "requests_per_minute", quota.TokensPerMinute: "tokens_per_minute"}
)

// tenantMetrics count by the tenant of a request's key, and by the model that an engine lists. So their
// labels come from the configuration and the fleet, and never from a client.
type tenantMetrics struct {
	mu       sync.Mutex
	requests map[string]*tenantRequests
	tokens   map[tenantModel]*tokenTotals
}

type tenantModel struct{ tenant, model string }

type tokenTotals struct{ all, estimated [kinds]uint64 }

type tenantRequests struct {
	// byClass counts by the first digit of the status.
	byClass [6]uint64
	limited [len(limitNames)]uint64
	// ttfts has a last bucket for those above every bound.
	ttfts       [len(ttftBounds) + 1]uint64
	ttftSeconds float64
}

func newTenantMetrics() *tenantMetrics {
	return &tenantMetrics{requests: map[string]*tenantRequests{}, tokens: map[tenantModel]*tokenTotals{}}
}

func entry[K comparable, V any](table map[K]*V, key K) *V {
	v := table[key]
	if v == nil {
		v = new(V)
		table[key] = v
	}
	return v
}

func (m *tenantMetrics) add(r *Record) {
	m.mu.Lock()
	defer m.mu.Unlock()
	requests := entry(m.requests, r.KeyTenant)
	requests.byClass[min(r.Status/100, 5)]++
	requests.limited[min(r.Limit, quota.TokensPerMinute)]++
	if r.TTFT > 0 {
		requests.ttfts[sort.SearchFloat64s(ttftBounds[:], r.TTFT.Seconds())]++
		requests.ttftSeconds += r.TTFT.Seconds()
	}
	if !r.Counted {
		return
	}
	key := tenantModel{r.KeyTenant, r.Model}
	if len(m.tokens) >= maxUsageSeries && m.tokens[key] == nil {
		key.model = otherModels
	}
	totals := entry(m.tokens, key)
	for kind, n := range r.tokens() {
		totals.all[kind] += uint64(n)
		if r.estimated[kind] {
			totals.estimated[kind] += uint64(n)
		}
	}
}

func copies[K comparable, V any](table map[K]*V) map[K]V {
	values := make(map[K]V, len(table))
	for key, v := range table {
		values[key] = *v
	}
	return values
}

func (m *tenantMetrics) write(w io.Writer) {
	m.mu.Lock()
	requests, tokens := copies(m.requests), copies(m.tokens)
	m.mu.Unlock()
	for _, tenant := range slices.Sorted(maps.Keys(requests)) {
		requests[tenant].write(w, label.Pair("tenant", tenant))
	}
	for key, totals := range tokens {
		labels := label.Pair("tenant", key.tenant) + "," + label.Pair("model", key.model)
		for kind, name := range kindNames {
			fmt.Fprintf(w, "warmpath_tenant_tokens_total{%s,kind=%q} %d\n", labels, name, totals.all[kind])
			fmt.Fprintf(w, "warmpath_tenant_estimated_tokens_total{%s,kind=%q} %d\n", labels, name, totals.estimated[kind])
		}
	}
}

func (t tenantRequests) write(w io.Writer, tenant string) {
	for class, n := range t.byClass {
		if n > 0 || class == 2 {
			fmt.Fprintf(w, "warmpath_tenant_requests_total{%s,status=\"%dxx\"} %d\n", tenant, class, n)
		}
	}
	for limit := quota.OpenRequests; limit <= quota.TokensPerMinute; limit++ {
		fmt.Fprintf(w, "warmpath_tenant_limited_total{%s,limit=%q} %d\n", tenant, limitNames[limit], t.limited[limit])
	}
	var count uint64
	for i, n := range t.ttfts {
		count += n
		bound := "+Inf"
		if i < len(ttftBounds) {
			bound = fmt.Sprint(ttftBounds[i])
		}
		fmt.Fprintf(w, "warmpath_tenant_ttft_seconds_bucket{%s,le=%q} %d\n", tenant, bound, count)
	}
	fmt.Fprintf(w, "warmpath_tenant_ttft_seconds_sum{%s} %g\nwarmpath_tenant_ttft_seconds_count{%[1]s} %[3]d\n", tenant, t.ttftSeconds, count)
}
