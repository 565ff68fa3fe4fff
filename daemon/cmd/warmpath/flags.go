package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"strings"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/config"
)

// newFlags starts a command's flags. synopsis is its usage line after "warmpath".
func newFlags(synopsis string) *flag.FlagSet {
	flags := flag.NewFlagSet(synopsis, flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	return flags
}

// parse reads flags wherever they stand, and returns the other arguments, of which there may be
// at most maxArgs (any number if negative). Return its error as it is.
func (e *env) parse(flags *flag.FlagSet, args []string, maxArgs int) ([]string, error) {
	var positional []string
	for {
		err := flags.Parse(args)
		if errors.Is(err, flag.ErrHelp) {
			printFlags(e.stdout, flags)
			return nil, err
		}
		if err != nil {
			return nil, usagef("%v", err)
		}
		rest := flags.Args()
		if taken := len(args) - len(rest); len(rest) == 0 || taken > 0 && args[taken-1] == "--" {
			positional = append(positional, rest...)
			break
		}
		positional, args = append(positional, rest[0]), rest[1:]
	}
	if maxArgs >= 0 && len(positional) > maxArgs {
		return nil, usagef("unexpected argument %q", positional[maxArgs])
	}
	return positional, nil
}

func printFlags(w io.Writer, flags *flag.FlagSet) {
	fmt.Fprintf(w, "Usage: warmpath %s\n", flags.Name())
	flags.VisitAll(func(f *flag.Flag) {
		value, usage := flag.UnquoteUsage(f)
		if f.DefValue != "" && f.DefValue != "false" && f.DefValue != "0" && f.DefValue != "0s" {
			usage += " (default " + f.DefValue + ")"
		}
		fmt.Fprintf(w, "\n  %s\n      %s\n", strings.TrimSpace("--"+f.Name+" "+value), usage)
	})
}

// adminFlags declares the flags that find a running daemon. Call the result after parsing.
func (e *env) adminFlags(flags *flag.FlagSet) func() (*api.Client, error) {
	address := flags.String("admin", "", "the daemon's admin `ADDR` (default $WARMPATH_ADMIN, then "+api.DefaultAddress+")")
	tokenFile := flags.String("admin-token-file", "", "`FILE` that holds the admin token (default: the token in $WARMPATH_ADMIN_TOKEN)")
	return func() (*api.Client, error) {
		token := e.getenv("WARMPATH_ADMIN_TOKEN")
		if *tokenFile != "" {
			var err error
			token, err = config.ReadSecret(*tokenFile)
			if err != nil {
				return nil, fmt.Errorf("read the admin token: %w", err)
			}
			if token == "" {
				fmt.Fprintf(e.stderr, "warmpath: %s holds no key, so no token is sent\n", *tokenFile)
			}
		}
		if *address == "" {
			*address = e.getenv("WARMPATH_ADMIN")
		}
		client, err := api.NewClient(*address, strings.TrimSpace(token))
		if err != nil {
			return nil, usagef("%v", err)
		}
		return client, nil
	}
}

// printJSON is what --json prints.
func (e *env) printJSON(value any) error {
	encoder := json.NewEncoder(e.stdout)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}
