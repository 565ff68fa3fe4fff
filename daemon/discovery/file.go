package discovery

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	maxFileBytes = 1 << 20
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
	content, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	switch {
	case err != nil:
		return nil, err
	case len(content) > maxFileBytes:
		return nil, fmt.Errorf("larger than %d bytes", maxFileBytes)
	case len(content) == 0:
		// This is what `generate > file` leaves while it runs, and after it fails.
		return nil, errors.New("the file is empty; to mean no endpoints, leave a # comment in it")
	}
	return content, nil
}

// parseList refuses the whole list for one bad line: skipping it would take an engine out for a typo.
func parseList(content []byte, normalize normalizer) ([]Endpoint, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	if err != nil || bytes.IndexByte(text, 0) >= 0 {
		return nil, errors.New("not a text file; save it as UTF-8")
	}
	var endpoints []Endpoint
	for i, line := range strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), "\n") {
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
