package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"text/tabwriter"

	"warmpath/assets/textfile"
	"warmpath/l7/router"
	"warmpath/scheduler"
)

func runExplain(ctx context.Context, e *env, args []string) error {
	flags := newFlags("explain [FILE] [--path PATH] [--header 'NAME: VALUE']... [--json] | --request-id ID   (the request body is in FILE, or on stdin)")
	connect := e.adminFlags(flags)
	path := flags.String("path", "", "the request's `PATH` (default: judged from the body)")
	header := http.Header{}
	flags.Func("header", "a request header as `'NAME: VALUE'`, for rules and sessions", func(text string) error {
		name, value, found := strings.Cut(text, ":")
		if !found {
			return errors.New("want NAME: VALUE")
		}
		header.Add(strings.TrimSpace(name), strings.TrimSpace(value))
		return nil
	})
	id := flags.String("request-id", "", "show instead where the recent request with this X-Request-Id `ID` went")
	asJSON := flags.Bool("json", false, "print JSON")
	files, err := e.parse(flags, args, 1)
	if err != nil {
		return err
	}
	client, err := connect()
	if err != nil {
		return err
	}
	if *id != "" {
		if len(files) > 0 || *path != "" || len(header) > 0 {
			return usagef("--request-id takes no body, --path or --header")
		}
		return explainPast(ctx, e, client, *id, *asJSON)
	}
	var body []byte
	if len(files) == 0 || files[0] == "-" {
		body, err = textfile.Read(e.stdin, maxRequestMiB)
	} else {
		body, err = textfile.ReadFile(files[0], maxRequestMiB)
	}
	if err != nil {
		return fmt.Errorf("read the request: %w", err)
	}
	var answer json.RawMessage
	if err := client.WithHeader(header).Call(ctx, http.MethodPost, "/api/explain?path="+url.QueryEscape(*path), body, &answer); err != nil {
		return err
	}
	if *asJSON {
		return e.printJSON(answer)
	}
	var explanation router.Explanation
	if err := json.Unmarshal(answer, &explanation); err != nil {
		return err
	}
	return writeExplanation(e.stdout, &explanation)
}

func cacheShortage(waiting, missingTokens int) string {
	return fmt.Sprintf("Waiting for room in a cache: %d. The endpoints need %d more tokens of cache.", waiting, missingTokens)
}

func writeExplanation(w io.Writer, x *router.Explanation) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	count, rule := "about ", ""
	if x.Exact {
		count = ""
	}
	if x.Rule != "" {
		rule = " by rule " + x.Rule
	}
	fmt.Fprintln(table, plainWhole(fmt.Sprintf("%s for %s, %s%d prompt tokens, pool %s%s, policy %s", x.Route, x.Model, count, x.PromptTokens, x.Pool, rule, x.Policy)))
	if x.FallbackFor != "" {
		fmt.Fprintln(table, plainWhole(x.FallbackFor+" has no usable endpoint, so this is its fallback."))
	}
	switch {
	case x.Choice == "":
		fmt.Fprintln(table, plainWhole("No endpoint can take it now: "+x.Reason))
	case x.Waits:
		fmt.Fprintln(table, plainWhole("It would wait, then probably go to "+x.Choice+": "+x.Reason))
	default:
		fmt.Fprintln(table, plainWhole("It would go to "+x.Choice+": "+x.Reason))
	}
	if sentence := explainLeader(x); sentence != "" {
		fmt.Fprintln(table, plainWhole(sentence))
	}
	if s := x.CacheShortage; s != nil {
		fmt.Fprintln(table, cacheShortage(s.Waiting, s.MissingTokens))
	}
	if len(x.Candidates) > 0 {
		fmt.Fprintln(table, "\n\tENDPOINT\tMATCHED\tBY\tOPEN\tOTHERS\tQUEUED\tKV\tCOST\tOF WHICH")
	}
	for _, c := range x.Candidates {
		mark := ""
		if c.Chosen {
			mark = "*"
		}
		var parts []string
		// The cost of slow start is shown as words.
		if c.Costs.Balance > scheduler.SlowStartSeconds/2 {
			c.Cost, c.Costs.Balance = c.Cost-scheduler.SlowStartSeconds, c.Costs.Balance-scheduler.SlowStartSeconds
			c.Unavailable = cmp.Or(c.Unavailable, "slow start")
		}
		part := func(name string, seconds float64) {
			if text := fmt.Sprintf("%.3f", seconds); strings.Trim(text, "-0.") != "" {
				parts = append(parts, name+" "+text)
			}
		}
		part("prefill", c.Costs.Prefill)
		part("recompute", c.Costs.Recompute)
		part("queue", c.Costs.Queue)
		part("decode", c.Costs.Decode)
		part("memory", c.Costs.Memory)
		part("adapter", c.Costs.Adapter)
		part("balance", c.Costs.Balance)
		part("affinity", c.Costs.Affinity)
		fmt.Fprintf(table, "%s\t%s\t%d\t%s\t%d\t%d\t%d\t%s\t%.3fs\t%s\n", mark, plain(because(c.Endpoint, c.Unavailable)), c.MatchedTokens, c.MatchedBy,
			c.Inflight, c.ForeignRequests, c.QueuedPrefillTokens, percent(&c.KVUsage), c.Cost, strings.Join(parts, ", "))
	}
	if len(x.Excluded) > 0 {
		fmt.Fprintln(table, "\nNot considered:")
	}
	for _, excluded := range x.Excluded {
		fmt.Fprintf(table, "  %s\t%s\n", plain(excluded.Endpoint), plain(excluded.Reason))
	}
	return table.Flush()
}
