package daemon

import (
	"io"
	"maps"
	"slices"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/l7/label"
)

// writeTenantMetrics writes what each tenant holds now. The recorder counts what it has used.
func (d *Daemon) writeTenantMetrics(w io.Writer) {
	accounts := d.ledger.Accounts()
	for _, name := range slices.Sorted(maps.Keys(accounts)) {
		a, labels := accounts[name], "{"+label.Pair("tenant", name)+"}"
		metrics.WriteGaugeUint64(w, "warmpath_tenant_open_requests"+labels, uint64(a.Open()))
		metrics.WriteGaugeFloat64(w, "warmpath_tenant_connections"+labels, float64(a.Connections.Load()))
		metrics.WriteGaugeFloat64(w, "warmpath_tenant_buffered_bytes"+labels, float64(a.Bytes.Load()))
	}
}
