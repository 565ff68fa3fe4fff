//go:build soak

package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"warmpath/bpf/netnstest"
)

const (
	engineAddr = "10.0.1.1:8000"
	daemonAddr = "10.0.2.2:8080"
	adminAddr  = "127.0.0.1:9190"
)

type host = netnstest.Host

// A network is an engine's host and a client's, each with a cable to the daemon's.
type network struct{ engine, daemon, client host }

func newNetwork(t *testing.T) network {
	n := network{netnstest.NewHost(t), netnstest.NewHost(t), netnstest.NewHost(t)}
	must(t, n.daemon.IP("link set lo up\n"))
	for i, far := range []host{n.engine, n.client} {
		cable, subnet := []string{"engine", "client"}[i], i+1
		must(t, n.daemon.IP("link add %[1]s type veth peer name eth0 netns %[2]s\n"+
			"address add 10.0.%[3]d.2/24 dev %[1]s\nlink set %[1]s up\n", cable, far.Path(), subnet))
		must(t, far.IP("address add 10.0.%d.1/24 dev eth0\nlink set eth0 up\n", subnet))
	}
	return n
}

// The places where a packet can be lost: a host, and the start of an nftables rule there.
type place struct {
	host host
	rule string
}

func (n network) places() []place {
	return []place{
		{n.daemon, "arriving iifname engine"},
		{n.engine, "arriving"}, // lost acknowledgements make retransmissions overlap
		{n.client, "arriving"},
		{n.daemon, "arriving iifname client"},
		{n.daemon, "leaving oifname client"}, // unlike the others, the sender learns of this one
	}
}

// lose replaces all loss: perMille packets of each thousand everywhere, and all in the dark places.
func (n network) lose(perMille int, dark ...place) error {
	for _, h := range []host{n.engine, n.daemon, n.client} {
		var rules []string
		for _, p := range n.places() {
			if p.host == h && perMille > 0 {
				rules = append(rules, fmt.Sprintf("%s numgen random mod 1000 < %d drop", p.rule, perMille))
			}
		}
		for _, p := range dark {
			if p.host == h {
				rules = append(rules, p.rule+" drop")
			}
		}
		if err := h.Filter(rules...); err != nil {
			return err
		}
	}
	return nil
}

// weather changes the network about once a second until ctx ends, and counts its blackouts.
func (n network) weather(ctx context.Context) (blackouts int, err error) {
	p := n.places()
	darkness := [][]place{{p[0], p[1]}, {p[1]}, {p[2], p[3]}, {p[0], p[1]}, {p[4]}, p, {p[0]}}
	losses := []int{0, 10, 0, 30, 3}
	for ; ctx.Err() == nil; blackouts++ {
		// Without offload, a large write travels, and is lost, in pieces.
		if err := n.engine.IP("link set eth0 gso_max_segs %d\n", []int{65535, 1}[blackouts%2]); err != nil {
			return blackouts, err
		}
		loss := losses[blackouts%len(losses)]
		if err := n.lose(loss); err != nil {
			return blackouts, err
		}
		time.Sleep(500*time.Millisecond + rand.N(time.Second))
		if err := n.lose(loss, darkness[blackouts%len(darkness)]...); err != nil {
			return blackouts, err
		}
		time.Sleep(300 * time.Millisecond)
	}
	return blackouts, n.lose(0)
}
