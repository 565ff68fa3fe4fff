// Package exposition gives a page of metrics its HELP and TYPE lines, and keeps each metric's lines together.
package exposition

import (
	"bytes"
	"fmt"
	"io"
	"strings"
)

const prefix = "warmpath_"

// Write copies a page in Prometheus's text format to w. Metrics that aren't warmpath's come first, as they are.
func Write(w io.Writer, page []byte) {
	var order []string
	lines := map[string][]byte{}
	for line := range bytes.Lines(page) {
		if !bytes.HasPrefix(line, []byte(prefix)) {
			_, _ = w.Write(line)
			continue
		}
		name := family(string(line[len(prefix):bytes.IndexAny(line, "{ ")]))
		if lines[name] == nil {
			order = append(order, name)
		}
		lines[name] = append(lines[name], line...)
	}
	for _, name := range order {
		if text := help[name]; text != "" {
			fmt.Fprintf(w, "# HELP %s%s %s\n", prefix, name, text)
		}
		fmt.Fprintf(w, "# TYPE %s%s %s\n%s", prefix, name, kind(name), lines[name])
	}
}

// family is the metric that a series belongs to.
func family(series string) string {
	for _, part := range []string{"_bucket", "_sum", "_count"} {
		if name, ok := strings.CutSuffix(series, part); ok && kind(name) == "histogram" {
			return name
		}
	}
	return series
}

// kind reads a metric's type from its name: all that are in seconds are histograms.
func kind(name string) string {
	switch {
	case strings.HasSuffix(name, "_total"):
		return "counter"
	case strings.HasSuffix(name, "_seconds"):
		return "histogram"
	}
	return "gauge"
}
