package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"warmpath/daemon/admin/api"
	"warmpath/l7/router"
)

// explainPast shows where a recent request went.
func explainPast(ctx context.Context, e *env, client *api.Client, id string, asJSON bool) error {
	var d api.Decision
	if err := client.Call(ctx, http.MethodGet, "/api/request?id="+url.QueryEscape(id), nil, &d); err != nil {
		return err
	}
	if asJSON {
		return e.printJSON(d)
	}
	writeDecision(e.stdout, &d)
	return nil
}

func writeDecision(w io.Writer, d *api.Decision) {
	sayIf := func(holds bool, format string, args ...any) {
		if holds {
			fmt.Fprintln(w, plainWhole(fmt.Sprintf(format, args...)))
		}
	}
	placed := d.Attempts > 0
	sayIf(true, "Request %s came at %s with %d prompt tokens, and its status was %d.", d.RequestID, d.Time.Format(time.RFC3339), d.PromptTokens, d.Status)
	sayIf(d.Error != "", "The balancer's error was %s.", d.Error)
	sayIf(d.Conversation != "", "Its conversation is %s.", d.Conversation)
	sayIf(d.Rule != "", "It matched the rule %s.", d.Rule)
	sayIf(d.FallbackFor != "", "%s had no usable endpoint, so it fell back to %s.", d.FallbackFor, d.Model)
	sayIf(d.QueueMillis >= 1, "It waited %.0f ms in the balancer.", d.QueueMillis)
	sayIf(!placed, "It was sent to no endpoint.")
	sayIf(d.Attempts > 1, "It took %d attempts, of which this is the last.", d.Attempts)
	sayIf(placed, "It went to %s because %s.", d.Endpoint, router.PlacementReason(d.Reason).Sentence())
	sayIf(placed, "%d tokens were believed cached there.", d.PredictedTokens)
	if d.CachedTokens != nil {
		sayIf(true, "The engine had %d.", *d.CachedTokens)
	}
	sayIf(d.BestEndpoint != "", "The best cache elsewhere was %s, with %d.", d.BestEndpoint, d.BestTokens)
}
