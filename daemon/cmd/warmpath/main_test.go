package main

import (
	"slices"
	"strings"
	"testing"
)

// result is what one command line did.
type result struct {
	status         int
	stdout, stderr string
}

// runCommand runs a command line in this process, with an empty environment.
func runCommand(t *testing.T, stdin string, args ...string) result {
	t.Helper()
	var stdout, stderr strings.Builder
	status := run(t.Context(), &env{strings.NewReader(stdin), &stdout, &stderr, func(string) string { return "" }}, args)
	return result{status, stdout.String(), stderr.String()}
}

func TestExitStatuses(t *testing.T) {
	f := func(status int, output string, args ...string) {
		t.Helper()
		got := runCommand(t, "", args...)
		if got.status != status || !strings.Contains(got.stdout+got.stderr, output) {
			t.Errorf("%q gave %+v, want status %d and %q", args, got, status, output)
		}
	}
	f(exitUsage, "Commands:")
	f(exitOK, "Commands:", "--help")
	f(exitUsage, `unknown command "sreve"`, "sreve")
	f(exitOK, "warmpath "+version, "version")
	f(exitOK, "warmpath "+version, "--version")
	f(exitUsage, `unexpected argument "x"`, "version", "x")
	f(exitUsage, "-nope", "version", "--nope")
	for _, c := range commands() {
		f(exitOK, "warmpath "+c.name, "help", c.name)
	}
}

func TestFlagsMayFollowArguments(t *testing.T) {
	flags := newFlags("drain")
	wait := flags.Bool("wait", false, "")
	got, err := (&env{}).parse(flags, []string{"a", "--wait", "b", "--", "--c", "--d"}, -1)
	if want := []string{"a", "b", "--c", "--d"}; err != nil || !*wait || !slices.Equal(got, want) {
		t.Errorf("got %q, wait %v, error %v; want %q", got, *wait, err, want)
	}
}
