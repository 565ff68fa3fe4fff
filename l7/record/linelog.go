package record

import (
	"bytes"
	"context"
	"io"
	"os"
	"sync"
	"sync/atomic"

	"github.com/VictoriaMetrics/metrics"
)

// batchBytes is about the most that one write holds.
const batchBytes = 48 << 10

// A format returns a function that writes a record to w as one line. Those writes can't fail.
type format func(w io.Writer) func(*Record)

// lineLog writes a line for each request, off the requests' path.
type lineLog struct {
	// enabled is written by setOutput.
	enabled atomic.Bool
	queue   chan *Record
	dropped *metrics.Counter

	mu     sync.Mutex
	out    io.Writer
	batch  bytes.Buffer
	encode func(*Record)
	// torn is set while the output ends in part of a line.
	torn bool
}

// newLineLog drops lines once it has fallen behind by queued.
func newLineLog(queued int, dropped *metrics.Counter) *lineLog {
	return &lineLog{queue: make(chan *Record, queued), dropped: dropped}
}

func (l *lineLog) setOutput(w io.Writer, f format) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.out, l.encode = w, f(&l.batch)
	l.enabled.Store(w != nil)
}

func (l *lineLog) add(r *Record) {
	if !l.enabled.Load() {
		return
	}
	select {
	case l.queue <- new(*r):
	default:
		l.dropped.Inc()
	}
}

func (l *lineLog) run(ctx context.Context) {
	for {
		select {
		case r := <-l.queue:
			l.write(r)
		case <-ctx.Done():
			if len(l.queue) == 0 {
				return
			}
		}
	}
}

// write logs r and whatever else is queued. Only whole lines reach the file, which a successor
// process may be appending to as well.
func (l *lineLog) write(r *Record) {
	r.AwaitTokens()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.out == nil {
		return
	}
	if l.torn {
		_, err := io.WriteString(l.out, "\n")
		if err != nil {
			l.dropped.Inc()
			return
		}
		l.torn = false
	}
	l.batch.Reset()
	l.encode(r)
	for waited := false; !waited && len(l.queue) > 0 && l.batch.Len() < batchBytes; {
		r = <-l.queue
		waited = r.AwaitTokens()
		l.encode(r)
	}
	text := l.batch.Bytes()
	if n, err := l.out.Write(text); err != nil {
		whole := bytes.LastIndexByte(text[:n], '\n') + 1
		l.dropped.Add(bytes.Count(text[whole:], []byte("\n")))
		l.torn = n > whole && !takeBack(l.out, int64(n-whole))
	}
}

// takeBack removes the last n bytes that were written to a file, which works on a full disk too.
// It reports whether it could.
func takeBack(w io.Writer, n int64) bool {
	file, ok := w.(*os.File)
	if !ok {
		return false
	}
	start, err := file.Seek(-n, io.SeekCurrent)
	if err != nil {
		return false
	}
	// Another process's lines must stay.
	if info, err := file.Stat(); err == nil && info.Size() == start+n && file.Truncate(start) == nil {
		return true
	}
	_, _ = file.Seek(0, io.SeekEnd)
	return false
}
