// Package scale holds benchmarks of how the daemon's cost grows with the fleet and with its queue.
// They run the warmpath binary that WARMPATH_BIN names, or else build one.
package scale
