package election

import (
	"context"
	"encoding/json"
	"net/url"
	"slices"

	"go.etcd.io/etcd/client/v3/concurrency"
)

// A campaign is this process's candidacy in one election.
type campaign struct {
	withdraw context.CancelFunc
	over     chan struct{} // closed once its key is gone
	// seen is set once its key has been read back.
	seen bool
}

// stand begins and ends campaigns, to be in just the named elections.
func (t *term) stand(names []string) {
	for name, c := range t.campaigns {
		if !slices.Contains(names, name) {
			c.withdraw()
		}
		// The next campaign there has the same key, so it waits until this one has deleted it.
		select {
		case <-c.over:
			delete(t.campaigns, name)
		default:
		}
	}
	for _, name := range names {
		if t.campaigns[name] == nil {
			t.campaigns[name] = t.begin(name)
		}
	}
}

func (t *term) begin(name string) *campaign {
	ctx, cancel := context.WithCancel(t.client.Ctx())
	c := &campaign{withdraw: cancel, over: make(chan struct{})}
	election := concurrency.NewElection(t.session, t.root+url.PathEscape(name))
	value, _ := json.Marshal(t.opts.Self) // Strings always encode.
	t.running.Go(func() {
		defer signal(t.wake)
		defer close(c.over)
		err := election.Campaign(ctx, string(value))
		if err == nil {
			<-ctx.Done()
			err = election.Resign(t.client.Ctx())
		}
		if err != nil && ctx.Err() == nil && !t.resigned.Load() {
			t.failed(err)
		}
	})
	return c
}

// checkKeys has a campaign begin again if someone has deleted its key. That is how an operator moves the lead.
func (t *term) checkKeys(standing map[string]bool) {
	for name, c := range t.campaigns {
		if c.seen && !standing[name] {
			c.withdraw()
		}
		c.seen = c.seen || standing[name]
	}
}
