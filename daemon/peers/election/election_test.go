//go:build ops

package election

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"warmpath/daemon/discovery/etcdtest"
	"warmpath/daemon/peers"
	"warmpath/guards/polltest"
)

const model = "org/model"

type candidate struct {
	*Elections
	stop func()

	mu    sync.Mutex
	heard []map[string]peers.Line
}

// stand returns once the candidate's key is in etcd, so that candidates are in the order of their starting.
func stand(t *testing.T, etcd *etcdtest.Server, id string) *candidate {
	c := new(candidate)
	c.Elections = New(Options{
		Client: func() (clientv3.Config, error) {
			return clientv3.Config{Endpoints: []string{etcd.URL}, Logger: zap.NewNop()}, nil
		},
		Self: peers.Peer{ID: id, Address: id + ":9191"}, Logger: slog.New(slog.DiscardHandler),
		OnLines: func(lines map[string]peers.Line) {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.heard = append(c.heard, lines)
		},
	})
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	c.stop = func() { cancel(); running.Wait() }
	t.Cleanup(c.stop)
	client := etcd.Client()
	before := len(keys(t, client))
	c.Campaign([]string{model})
	running.Go(func() { c.Run(ctx) })
	polltest.Eventually(t, id+" to stand", func() bool { return len(keys(t, client)) > before })
	return c
}

// keys lists the model's candidacies from the oldest.
func keys(t *testing.T, client *clientv3.Client) (names []string) {
	response, err := client.Get(t.Context(), "/warmpath/peers/v1/org%2Fmodel/", clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByCreateRevision, clientv3.SortAscend))
	if err != nil {
		t.Fatal(err)
	}
	for _, pair := range response.Kvs {
		names = append(names, string(pair.Key))
	}
	return names
}

func (c *candidate) changes() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.heard)
}

func waitLine(t *testing.T, name, leader, deputy string, all ...*candidate) {
	t.Helper()
	for _, c := range all {
		polltest.Eventually(t, fmt.Sprintf("%s to hear of %q and %q", c.opts.Self.ID, leader, deputy), func() bool {
			c.mu.Lock()
			defer c.mu.Unlock()
			return len(c.heard) > 0 && c.heard[len(c.heard)-1][name].Leader.ID == leader && c.heard[len(c.heard)-1][name].Deputy.ID == deputy
		})
	}
}

func TestTheLeadMovesDownTheLine(t *testing.T) {
	t.Parallel()
	etcd := etcdtest.Start(t)
	client := etcd.Client()
	a, b, c := stand(t, etcd, "a"), stand(t, etcd, "b"), stand(t, etcd, "c")
	waitLine(t, model, "a", "b", a, b, c)

	t.Log("each model has its own election, and a stray key disturbs none")
	if _, err := client.Put(t.Context(), "/warmpath/peers/v1/other/stray", "not JSON"); err != nil {
		t.Fatal(err)
	}
	c.Campaign([]string{model, "other"})
	waitLine(t, "other", "c", "", a, b, c)
	c.Campaign([]string{model})
	waitLine(t, "other", "", "", a, b, c)

	t.Log("an operator deletes the leader's key, which sends it to the back")
	if _, err := client.Delete(t.Context(), keys(t, client)[0]); err != nil {
		t.Fatal(err)
	}
	waitLine(t, model, "b", "c", a, b, c)
	b.Resign()
	waitLine(t, model, "c", "a", a, b, c)
	c.stop()
	waitLine(t, model, "a", "", a, b)
}

func TestLosingEtcdChangesNothing(t *testing.T) {
	t.Parallel()
	etcd := etcdtest.Start(t)
	all := []*candidate{stand(t, etcd, "a"), stand(t, etcd, "b"), stand(t, etcd, "c")}
	waitLine(t, model, "a", "b", all...)
	before := all[2].changes()
	outage := func(meanwhile func()) {
		etcd.Kill()
		for _, c := range all {
			polltest.Eventually(t, "the outage to show", func() bool { return c.Err() != nil })
		}
		meanwhile()
		etcd.Restart()
		for _, c := range all {
			polltest.Eventually(t, "etcd's return to show", func() bool { return c.Err() == nil })
		}
	}
	if outage(func() {}); all[2].changes() != before {
		t.Errorf("the line changed: %v", all[2].heard)
	}

	t.Log("etcd returns without its data, and all stand again")
	outage(etcd.Wipe)
	client := etcd.Client()
	polltest.Eventually(t, "all to stand", func() bool { return len(keys(t, client)) == len(all) })
}
