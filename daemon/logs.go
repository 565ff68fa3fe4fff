package daemon

import (
	"fmt"
	"io"
	"os"

	"warmpath/daemon/config"
	"warmpath/l7/record"
	"warmpath/l7/record/tracefile"
)

// logs are the outputs for finished requests. Each reload opens them anew, for log rotation.
type logs struct {
	// access and trace are nil while they are off.
	access, trace io.Writer
	traceKey      *tracefile.Key
	files         []*os.File
}

func openLogs(c config.Log, stdout io.Writer) (l logs, err error) {
	if c.TraceFile != "" {
		if l.traceKey, err = tracefile.OpenKey(string(c.TraceFile)); err != nil {
			return logs{}, fmt.Errorf("log.trace_file: %w", err)
		}
	}
	if l.access, err = l.open(c.AccessFile, stdout); err != nil {
		return logs{}, fmt.Errorf("log.access_file: %w", err)
	}
	if l.trace, err = l.open(c.TraceFile, stdout); err != nil {
		l.close()
		return logs{}, fmt.Errorf("log.trace_file: %w", err)
	}
	return l, nil
}

func (l *logs) open(path config.Path, stdout io.Writer) (io.Writer, error) {
	switch path {
	case "":
		return nil, nil
	case config.Stdout:
		return stdout, nil
	}
	file, err := os.OpenFile(string(path), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o640)
	if err != nil {
		return nil, err
	}
	l.files = append(l.files, file)
	return file, nil
}

func (l *logs) attach(recorder *record.Recorder) {
	recorder.SetAccessLog(l.access)
	recorder.SetTrace(l.trace, l.traceKey)
}

func (l *logs) close() {
	for _, file := range l.files {
		file.Close()
	}
}
