// Command warmpath balances requests over LLM engines by where their prompts are cached.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
	"text/tabwriter"
)

// version is set by the linker.
var version = "unknown"

// Exit statuses.
const (
	exitOK      = 0
	exitFailure = 1
	exitUsage   = 2
)

// env is all that a command takes from its process, so that commands run inside tests.
type env struct {
	stdin  io.Reader
	stdout io.Writer
	stderr io.Writer
	getenv func(string) string
}

// command is one row of the command table.
type command struct {
	name    string
	summary string
	// run gets the arguments after the name. ctx ends at the first SIGINT or SIGTERM.
	// It returns usagef's error for wrong usage, and errReported once it has printed its own failure.
	run func(ctx context.Context, e *env, args []string) error
}

// errReported fails the command without a further message.
var errReported = errors.New("failure already reported")

// usageError is a mistake in the command line.
type usageError struct{ message string }

func (e *usageError) Error() string { return e.message }

func usagef(format string, args ...any) error {
	return &usageError{fmt.Sprintf(format, args...)}
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// Once the first signal has come, the next has its default effect and ends the process.
	context.AfterFunc(ctx, stop)
	os.Exit(run(ctx, &env{os.Stdin, os.Stdout, os.Stderr, os.Getenv}, os.Args[1:]))
}

// run carries out one command line and returns its exit status.
func run(ctx context.Context, e *env, args []string) int {
	if len(args) == 0 {
		printCommands(e.stderr)
		return exitUsage
	}
	name, rest := args[0], args[1:]
	switch name {
	case "help", "-h", "-help", "--help":
		if len(rest) == 0 {
			printCommands(e.stdout)
			return exitOK
		}
		name, rest = rest[0], []string{"--help"}
	case "-version", "--version":
		name = "version"
	}
	for _, c := range commands() {
		if c.name == name {
			return exitStatus(e, name, c.run(ctx, e, rest))
		}
	}
	fmt.Fprintf(e.stderr, "warmpath: unknown command %q\n\n", name)
	printCommands(e.stderr)
	return exitUsage
}

func exitStatus(e *env, name string, err error) int {
	var usage *usageError
	switch {
	case err == nil, errors.Is(err, flag.ErrHelp):
		return exitOK
	case errors.Is(err, errReported):
		return exitFailure
	case errors.As(err, &usage):
		fmt.Fprintf(e.stderr, "warmpath %s: %v\nRun 'warmpath %s --help' for its usage.\n", name, err, name)
		return exitUsage
	default:
		fmt.Fprintf(e.stderr, "warmpath %s: %v\n", name, err)
		return exitFailure
	}
}

func printCommands(w io.Writer) {
	fmt.Fprint(w, "Usage: warmpath COMMAND [FLAGS]\n\nCommands:\n")
	table := tabwriter.NewWriter(w, 0, 0, 3, ' ', 0)
	for _, c := range commands() {
		fmt.Fprintf(table, "  %s\t%s\n", c.name, c.summary)
	}
	table.Flush()
	fmt.Fprint(w, "\nRun 'warmpath COMMAND --help' for a command's flags.\n")
}
