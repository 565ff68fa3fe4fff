package discovery

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"warmpath/assets/textfile"
)

const (
	maxFileMiB = 1
	// settleTime is how long new content must stay the same, lest a file be read half written.
	settleTime = 100 * time.Millisecond
)

// fileSource reads instead of using inotify, which misses swapped symlinks and network file systems.
type fileSource struct {
	config    File
	normalize normalizer
}

func (s *fileSource) watch(ctx context.Context, report reporter) {
	var settled []byte
	for {
		content, err := readList(s.config.Path)
		if err == nil && !bytes.Equal(content, settled) {
			if !sleep(ctx, settleTime) {
				return
			}
			if again, _ := readList(s.config.Path); !bytes.Equal(again, content) {
				continue
			}
			settled = content
			var endpoints []Endpoint
			if endpoints, err = parseList(content, s.normalize); err == nil {
				report(answer{Endpoints: endpoints}, nil)
			}
		}
		if err != nil {
			settled = nil
			report(answer{}, err)
		}
		if !sleep(ctx, cmp.Or(s.config.Interval, time.Second)) {
			return
		}
	}
}

func readList(path string) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // a FIFO must not hang the watcher
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.New("not a regular file")
	}
	text, err := textfile.Read(file, maxFileMiB)
	if err == nil && len(text) == 0 {
		// This is what `generate > file` leaves while it runs, and after it fails.
		return nil, errors.New("the file is empty; to mean no endpoints, leave a # comment in it")
	}
	return text, err
}

// parseList refuses the whole list for one bad line: skipping it would take an engine out for a typo.
func parseList(text []byte, normalize normalizer) ([]Endpoint, error) {
	if bytes.IndexByte(text, 0) >= 0 {
		return nil, errors.New("not a text file; save it as UTF-8")
	}
	var endpoints []Endpoint
	for i, line := range textfile.Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		if strings.TrimSpace(line) == "" {
			continue
		}
		e, err := parseLine(line, normalize)
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", i+1, err)
		}
		endpoints = append(endpoints, e)
	}
	return endpoints, nil
}
