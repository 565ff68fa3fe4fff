package doctor

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

func TestFindings(t *testing.T) {
	// f changes one file of a sound machine, and expects one finding that isn't OK, or none.
	f := func(s Subject, path, content string, level Level, detail string) {
		t.Helper()
		files := map[string]string{
			"sys/kernel/osrelease":             "6.1.0-40-amd64\n",
			"sys/net/core/somaxconn":           "4096\n",
			"sys/net/ipv4/ip_local_port_range": "32768\t60999\n",
			"7/status":                         "CapEff:\t0000008000001000\nCpus_allowed_list:\t0-3,8\n",
			"7/limits":                         "Max open files            524288               524288               files\n",
			"7/task/9/status":                  "Cpus_allowed_list:\t8\n",
		}
		files[path] = content
		proc := fstest.MapFS{}
		for path, content := range files {
			proc[path] = &fstest.MapFile{Data: []byte(content)}
		}
		s.Proc, s.Process = proc, "7"
		got := slices.DeleteFunc(Examine(s), func(f Finding) bool { return f.Level == OK })
		if level == OK && len(got) == 0 || len(got) == 1 && got[0].Level == level && strings.Contains(got[0].Detail, detail) {
			return
		}
		t.Errorf("want %s %q, got %+v", level, detail, got)
	}
	const unprivileged = "CapEff:\t0000000000001000\nCpus_allowed_list:\t0\n"
	f(Subject{TokenizerCPUs: []int{8, 3}}, "none", "", OK, "")
	f(Subject{}, "sys/kernel/osrelease", "5.15.0", Warning, "predates")
	f(Subject{}, "sys/kernel/osrelease", "5.17.0-1-generic", OK, "")
	f(Subject{}, "7/status", unprivileged, Warning, "lacks CAP_BPF;")
	f(Subject{FastPath: "on"}, "7/status", unprivileged, Failure, "will not start")
	f(Subject{FastPath: "off"}, "7/status", unprivileged, OK, "")
	f(Subject{Steering: func() error { return errors.New("refused") }}, "none", "", Warning, "refused")
	f(Subject{}, "7/limits", "Max open files 1024 4096 files", Warning, "about 512 streams")
	f(Subject{}, "7/limits", "", Warning, "could not tell")
	f(Subject{}, "sys/net/core/somaxconn", "128", Warning, "128 connections")
	f(Subject{}, "sys/net/ipv4/ip_local_port_range", "1000 1999", Warning, "1000 for")
	f(Subject{TokenizerCPUs: []int{4}}, "none", "", Failure, "names CPU 4")
	f(Subject{TokenizerCPUs: []int{0, 1, 2, 3, 8}}, "none", "", Warning, "every CPU")
	f(Subject{TokenizerCPUs: []int{1}}, "none", "", Warning, "no thread is pinned")
}

func TestThisKernelsFilesAreUnderstood(t *testing.T) {
	for _, finding := range Examine(Subject{Proc: os.DirFS("/proc"), Process: "self"}) {
		if strings.Contains(finding.Detail, "could not tell") {
			t.Errorf("%+v", finding)
		}
	}
}

func FuzzParseCPUs(f *testing.F) {
	for _, seed := range []string{"0-3,8", "", "3-1", "0-99999999999", "1,1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, list string) {
		if cpus, _ := parseCPUs(list); len(cpus) > maxCPU+1 || !slices.IsSorted(cpus) {
			t.Fatalf("%q gave %v", list, cpus)
		}
	})
}
