package record

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/VictoriaMetrics/metrics"
)

// logAroundFullDisk writes requests 1 to 4. The disk fills in the middle of 2, and clears before 4.
// It returns the ids on the whole lines, and how many other lines there are.
func logAroundFullDisk(t *testing.T, w io.Writer, read func() []byte, limit func(bytes uint64)) (ids []string, torn int) {
	a := newLineLog(1, new(metrics.Counter))
	a.setOutput(w, accessFormat)
	log := func(id string) {
		r := new(Record)
		r.SetRequestID([]byte(id))
		a.write(r)
	}
	log("1")
	limit(uint64(len(read()) + 20))
	log("2")
	log("3")
	limit(1 << 40)
	log("4")
	for line := range bytes.Lines(read()) {
		var entry struct {
			ID string `json:"request_id"`
		}
		if json.Unmarshal(line, &entry) == nil {
			ids = append(ids, entry.ID)
		} else {
			torn++
		}
	}
	if a.dropped.Get() != 2 {
		t.Errorf("%d lines were counted as dropped", a.dropped.Get())
	}
	return ids, torn
}

func TestAFullDiskLeavesOnlyWholeLines(t *testing.T) {
	var before syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_FSIZE, &before); err != nil {
		t.Fatal(err)
	}
	// Standard output may be a file that was not opened for appending.
	for _, mode := range []int{os.O_APPEND, 0} {
		path := filepath.Join(t.TempDir(), "access.log")
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|mode, 0o600)
		if err != nil {
			t.Fatal(err)
		}
		defer file.Close()
		read := func() []byte {
			text, _ := os.ReadFile(path)
			return text
		}
		ids, torn := logAroundFullDisk(t, file, read, func(bytes uint64) {
			limit := before
			if bytes < 1<<40 {
				limit.Cur = bytes
			}
			if err := syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit); err != nil {
				t.Fatal(err)
			}
		})
		if !slices.Equal(ids, []string{"1", "4"}) || torn > 0 {
			t.Errorf("got %s", read())
		}
	}
}

// device is an output that can't be shortened.
type device struct {
	text []byte
	room int
}

func (d *device) Write(p []byte) (int, error) {
	n := min(len(p), d.room-len(d.text))
	d.text = append(d.text, p[:n]...)
	if n < len(p) {
		return n, syscall.ENOSPC
	}
	return n, nil
}

func TestATornLineThatMustStayIsJoinedToNoOther(t *testing.T) {
	d := &device{room: 1 << 20}
	ids, torn := logAroundFullDisk(t, d, func() []byte { return d.text }, func(bytes uint64) { d.room = int(bytes) })
	if !slices.Equal(ids, []string{"1", "4"}) || torn != 1 {
		t.Errorf("got %s", d.text)
	}
}
