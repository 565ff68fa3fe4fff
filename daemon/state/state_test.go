package state

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

func open(t *testing.T, dir string) *Store {
	t.Helper()
	s, err := Open(Options{Dir: dir})
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func drain(s *Store, url string) error {
	_, err := s.Update(func(st *State) { st.Drained = append(st.Drained, url) })
	return err
}

func write(t *testing.T, dir, content string) {
	t.Helper()
	if err := os.WriteFile(filepath.Join(dir, "state.json"), []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
}

const formatOne = `{"version":1,"data":{"endpoints":[{"url":"http://a:1","pool":"p","role":"decode"}],
"drained":["http://b:1"],"removed":["http://c:1"]}}`

func TestFormatOneIsReadAsEditorsSaveIt(t *testing.T) {
	want := State{[]Endpoint{{URL: "http://a:1", Pool: "p", Role: "decode"}}, []string{"http://b:1"}, []string{"http://c:1"}, nil}
	utf16 := "\xff\xfe" + strings.Join(strings.Split(formatOne, ""), "\x00") + "\x00"
	for _, content := range []string{formatOne, "\ufeff" + strings.ReplaceAll(formatOne, "\n", "\r\n"), utf16} {
		dir := t.TempDir()
		write(t, dir, content)
		if got := open(t, dir).Load(); !reflect.DeepEqual(got, want) {
			t.Errorf("%q gave %+v", content, got)
		}
	}
}

func TestWithoutDirectoryValuesStayInMemory(t *testing.T) {
	s := open(t, "")
	if err := drain(s, "a"); err != nil {
		t.Fatal(err)
	}
	s.Load().Drained[0] = "the caller's copy"
	if got := s.Load().Drained; s.Durable() || !slices.Equal(got, []string{"a"}) {
		t.Errorf("durable %v, drained %v", s.Durable(), got)
	}
}

func TestDamagedFileIsSetAside(t *testing.T) {
	for name, content := range map[string]string{
		"empty":         "",
		"too large":     formatOne + strings.Repeat(" ", maxFileMiB<<20),
		"truncated":     formatOne[:60],
		"zeroed":        strings.Repeat("\x00", 4096),
		"no version":    `{"data":{}}`,
		"no data":       `{"version":1,"data":null}`,
		"other version": `{"version":4,"data":[]}`,
		"mangled key":   strings.Replace(formatOne, "drained", "drainfd", 1),
		"wrong type":    `{"version":1,"data":{"drained":7}}`,
		"no URL":        `{"version":1,"data":{"endpoints":[{}]}}`,
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			write(t, dir, content)
			var log bytes.Buffer
			s, err := Open(Options{Dir: dir, Logger: slog.New(slog.NewTextHandler(&log, nil))})
			if err != nil {
				t.Fatal(err)
			}
			kept, _ := filepath.Glob(filepath.Join(dir, "state.json.damaged-*"))
			if len(kept) != 1 {
				t.Fatalf("set aside: %v", kept)
			}
			if got, _ := os.ReadFile(kept[0]); string(got) != content {
				t.Errorf("the copy holds %q", got)
			}
			if !strings.Contains(log.String(), "WARN") || !strings.Contains(log.String(), kept[0]) {
				t.Errorf("log: %s", &log)
			}
			if got := s.Load(); !reflect.DeepEqual(got, State{}) {
				t.Errorf("loaded %+v", got)
			}
		})
	}
}

func TestDamageWhileRunningLosesNothingAndCopiesAreBounded(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir)
	const rounds = maxSetAside + 3
	for i := range rounds {
		write(t, dir, "{")
		if err := drain(s, fmt.Sprint(i)); err != nil {
			t.Fatal(err)
		}
	}
	kept, _ := filepath.Glob(filepath.Join(dir, "*.damaged-*"))
	if got := open(t, dir).Load().Drained; len(got) != rounds || len(kept) != maxSetAside {
		t.Errorf("%d drains, %d copies", len(got), len(kept))
	}
}

func TestRetiringProcessLeavesItsSuccessorsFormatAlone(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir)
	const newer = `{"version":4,"data":{}}`
	write(t, dir, newer)
	err := drain(s, "a")
	if got, _ := os.ReadFile(filepath.Join(dir, "state.json")); !errors.Is(err, errOtherVersion) || string(got) != newer {
		t.Errorf("error %v, file %s", err, got)
	}
}

func TestFailedWriteChangesNothing(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir)
	if err := os.Mkdir(filepath.Join(dir, "state.json.tmp"), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := drain(s, "a"); err == nil || len(s.Load().Drained) != 0 {
		t.Errorf("error %v, state %+v", err, s.Load())
	}
}

func TestOverlappingWritersLoseNothing(t *testing.T) {
	dir := t.TempDir()
	var wg sync.WaitGroup
	for writer := range 3 {
		s := open(t, dir)
		wg.Go(func() {
			for i := range 10 {
				if err := drain(s, fmt.Sprint(writer, "-", i)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
	if got := open(t, dir).Load().Drained; len(got) != 30 {
		t.Errorf("%d of 30 drains kept", len(got))
	}
}

func TestWatchSeesTheOtherProcess(t *testing.T) {
	dir := t.TempDir()
	watcher, other := open(t, dir), open(t, dir)
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	// The watcher's own update reads the other's change first, and must not swallow the news.
	if err := errors.Join(drain(other, "a"), drain(watcher, "b")); err != nil {
		t.Fatal(err)
	}
	var seen []string
	watcher.Watch(ctx, func(st State) {
		seen = append(seen, strings.Join(st.Drained, ""))
		if len(seen) > 1 || drain(other, "c") != nil {
			cancel()
		}
	})
	if !slices.Equal(seen, []string{"ab", "abc"}) {
		t.Errorf("saw %v", seen)
	}
}

func TestAcknowledgedUpdatesSurviveKill(t *testing.T) {
	if dir := os.Getenv("STATE_TEST_WRITER"); dir != "" {
		s := open(t, dir)
		for i := 0; i < 10000 && drain(s, fmt.Sprint(os.Getpid(), "-", i)) == nil; i++ {
			fmt.Print(os.Getpid(), "-", i, "\n")
		}
		return
	}
	dir := t.TempDir()
	var acknowledged []string
	for round := range 4 {
		cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), "STATE_TEST_WRITER="+dir)
		out, _ := cmd.StdoutPipe()
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		for lines, n := bufio.NewScanner(out), 0; lines.Scan(); n++ {
			acknowledged = append(acknowledged, lines.Text())
			if n == round {
				_ = cmd.Process.Kill()
			}
		}
		_ = cmd.Wait()
	}
	stored := open(t, dir).Load().Drained
	lost := slices.DeleteFunc(slices.Clone(acknowledged), func(url string) bool { return slices.Contains(stored, url) })
	if len(acknowledged) < 10 || len(lost) > 0 {
		t.Errorf("of %d acknowledged, lost %v", len(acknowledged), lost)
	}
}

func FuzzDecode(f *testing.F) {
	for _, seed := range []string{formatOne, formatOne[:60], "", `{"version":2}`, `{"version":1,"data":{"drained":[null]}}`} {
		f.Add([]byte(seed))
	}
	file := Store{version: 1}
	f.Fuzz(func(t *testing.T, data []byte) {
		v, err := decode[State](data, 1)
		if err != nil {
			return
		}
		encoded, err := file.encode(v)
		if err != nil {
			t.Fatalf("read but cannot write: %v", err)
		}
		if again, err := decode[State](encoded, 1); err != nil || fmt.Sprint(again) != fmt.Sprint(v) {
			t.Fatalf("%v became %v (%v)", v, again, err)
		}
	})
}
