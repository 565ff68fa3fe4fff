//go:build soak

package soak

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"

	"warmpath/l7/record"
)

// checkResumed reads the access log for the chats and completions that an engine failed in mid-stream,
// and wants 95% of them whole. The clients have judged what each of them got.
func (r *run) checkResumed() {
	log, err := os.ReadFile(filepath.Join(r.Dir, "access.log"))
	if err != nil {
		r.t.Fatal(err)
	}
	var failed, whole int
	for line := range bytes.Lines(log) {
		var request struct {
			Route           string
			Stream          bool
			Status, Resumed int
			EndedBy         record.EndedBy `json:"ended_by"`
		}
		if json.Unmarshal(line, &request) != nil || !request.Stream || request.Status != 200 || request.Route != "chat" && request.Route != "completions" {
			continue
		}
		switch {
		case request.EndedBy == record.EndedEngine || request.EndedBy == record.EndedTimeout:
			failed++
			r.t.Logf("not resumed: %s", bytes.TrimSpace(line))
		case request.EndedBy == record.EndedComplete && request.Resumed > 0:
			failed, whole = failed+1, whole+1
		}
	}
	r.t.Logf("engines failed %d chats and completions in mid-stream, of which %d ended whole", failed, whole)
	if failed == 0 || whole*100 < failed*95 {
		r.t.Errorf("only %d of %d streams were resumed to their end", whole, failed)
	}
}
