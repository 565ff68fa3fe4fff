// Package label spells the labels of metrics whose values are somebody else's text.
package label

import "strings"

var escapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

// Pair returns name="value" in Prometheus's text format, which is UTF-8 and lacks most of Go's escapes.
func Pair(name, value string) string {
	return name + `="` + escapes.Replace(strings.ToValidUTF8(value, "?")) + `"`
}
