package record

import (
	"encoding/json"
	"io"

	"warmpath/l7/record/tracefile"
)

// traceFormat is the format of the trace under one key.
func traceFormat(key *tracefile.Key) format {
	return func(w io.Writer) func(*Record) {
		lines := json.NewEncoder(w)
		return func(r *Record) {
			line := key.Line(r.Sample)
			line.Time, line.Model, line.Status = r.Time, r.Model, r.Status
			line.PromptTokens, line.OutputTokens = r.PromptTokens, r.OutputTokens
			if r.Streamed && r.TTFT > 0 {
				line.DecodeMillis = (r.Duration - r.TTFT).Milliseconds()
			}
			_ = lines.Encode(line)
		}
	}
}
