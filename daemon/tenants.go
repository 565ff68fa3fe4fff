package daemon

import (
	"io"
	"maps"
	"slices"

	"github.com/VictoriaMetrics/metrics"
)

// writeTenantMetrics writes what each tenant holds now. The recorder counts what it has used.
func (d *Daemon) writeTenantMetrics(w io.Writer) {
	accounts := d.ledger.Accounts()
	for _, name := range slices.Sorted(maps.Keys(accounts)) {
		a, label := accounts[name], `{tenant=`+quoteLabel(name)+`}`
		metrics.WriteGaugeUint64(w, "warmpath_tenant_open_requests"+label, uint64(a.Open()))
		metrics.WriteGaugeFloat64(w, "warmpath_tenant_connections"+label, float64(a.Connections.Load()))
		metrics.WriteGaugeFloat64(w, "warmpath_tenant_buffered_bytes"+label, float64(a.Bytes.Load()))
	}
}
