// Command warmpath-bench simulates engines, makes load, and compares routers.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"syscall"
)

// env is where a command writes, so that commands run inside tests.
type env struct{ stdout, stderr io.Writer }

// command is one row of the command table. Its ctx ends at the first SIGINT or SIGTERM.
type command struct {
	name    string
	summary string
	run     func(ctx context.Context, e *env, args []string) error
}

// usageError is a mistake in the command line.
type usageError string

func (e usageError) Error() string { return string(e) }

func usagef(format string, args ...any) error { return usageError(fmt.Sprintf(format, args...)) }

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	os.Exit(run(ctx, &env{os.Stdout, os.Stderr}, os.Args[1:]))
}

// run returns the exit status: 0 for success, 1 for failure, 2 for wrong usage.
func run(ctx context.Context, e *env, args []string) int {
	name := append(slices.Clone(args), "")[0]
	index := slices.IndexFunc(commands(), func(c command) bool { return c.name == name })
	if index < 0 {
		out, status := e.stderr, 2
		if slices.Contains([]string{"help", "-h", "-help", "--help"}, name) {
			out, status = e.stdout, 0
		} else if name != "" {
			fmt.Fprintf(out, "warmpath-bench: unknown command %q\n", name)
		}
		fmt.Fprintln(out, "Usage: warmpath-bench COMMAND [FLAGS]")
		for _, c := range commands() {
			fmt.Fprintf(out, "  %-9s%s\n", c.name, c.summary)
		}
		return status
	}
	err := commands()[index].run(ctx, e, args[1:])
	if err == nil || errors.Is(err, flag.ErrHelp) {
		return 0
	}
	fmt.Fprintf(e.stderr, "warmpath-bench %s: %v\n", name, err)
	if errors.As(err, new(usageError)) {
		return 2
	}
	return 1
}

// newFlags starts a command's flags. synopsis is its usage line after "warmpath-bench".
func newFlags(synopsis string) *flag.FlagSet { return flag.NewFlagSet(synopsis, flag.ContinueOnError) }

// parse reads the flags, and refuses other arguments. Return its error as it is.
func (e *env) parse(flags *flag.FlagSet, args []string) error {
	flags.SetOutput(io.Discard)
	switch err := flags.Parse(args); {
	case errors.Is(err, flag.ErrHelp):
		fmt.Fprintf(e.stdout, "Usage: warmpath-bench %s\n", flags.Name())
		flags.SetOutput(e.stdout)
		flags.PrintDefaults()
		return err
	case err != nil:
		return usagef("%v", err)
	case flags.NArg() > 0:
		return usagef("unexpected argument %q", flags.Arg(0))
	}
	return nil
}

// positive refuses any of the named number or duration flags that is not above zero.
func positive(flags *flag.FlagSet, names ...string) error {
	for _, name := range names {
		var value float64
		text := flags.Lookup(name).Value.String()
		// A duration's leading number has its sign.
		if _, err := fmt.Sscanf(text, "%f", &value); err != nil || !(value > 0) || value > 1e12 {
			return usagef("--%s must be above zero and at most 1e12, not %s", name, text)
		}
	}
	return nil
}

func (e *env) printJSON(value any) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err == nil {
		_, err = fmt.Fprintf(e.stdout, "%s\n", text)
	}
	return err
}
