//go:build soak

package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const (
	engineAddr = "10.0.1.1:8000"
	daemonAddr = "10.0.2.2:8080"
	adminAddr  = "127.0.0.1:9190"
)

// A host is a network namespace without a name, so that it goes away with the test's process.
type host struct{ file *os.File }

func currentHost() (host, error) {
	file, err := os.Open("/proc/thread-self/ns/net")
	return host{file}, err
}

func (h host) enter() error { return unix.Setns(int(h.file.Fd()), unix.CLONE_NEWNET) }

// visit calls f after move has taken this thread to another namespace, and then brings it back.
func visit(move, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := currentHost()
	if err != nil {
		return err
	}
	defer home.file.Close()
	if err := move(); err != nil {
		return err
	}
	defer func() {
		if err := home.enter(); err != nil {
			panic(err)
		}
	}()
	return f()
}

func newHost(t *testing.T) (h host) {
	must(t, visit(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		h, err = currentHost()
		return err
	}))
	t.Cleanup(func() { h.file.Close() })
	return h
}

// do calls f inside the host. The sockets and processes that f makes stay there.
func (h host) do(f func() error) error { return visit(h.enter, f) }

func (h host) path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), h.file.Fd()) }

func (h host) run(input string, command ...string) error {
	return h.do(func() error {
		cmd := exec.Command(command[0], command[1:]...)
		cmd.Stdin = strings.NewReader(input)
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s", command[0], err, output)
		}
		return nil
	})
}

func (h host) ip(format string, args ...any) error {
	return h.run(fmt.Sprintf(format, args...), "ip", "-batch", "-")
}

func (h host) dial(dialer *net.Dialer, addr string) (conn net.Conn, err error) {
	err = h.do(func() error {
		conn, err = dialer.Dial("tcp4", addr)
		return err
	})
	return conn, err
}

// A network is an engine's host and a client's, each with a cable to the daemon's.
type network struct{ engine, daemon, client host }

func newNetwork(t *testing.T) network {
	n := network{newHost(t), newHost(t), newHost(t)}
	must(t, n.daemon.ip("link set lo up\n"))
	for i, far := range []host{n.engine, n.client} {
		cable, subnet := []string{"engine", "client"}[i], i+1
		must(t, n.daemon.ip("link add %[1]s type veth peer name eth0 netns %[2]s\n"+
			"address add 10.0.%[3]d.2/24 dev %[1]s\nlink set %[1]s up\n", cable, far.path(), subnet))
		must(t, far.ip("address add 10.0.%d.1/24 dev eth0\nlink set eth0 up\n", subnet))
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
		rules := "flush ruleset\nadd table ip loss\n" +
			"add chain ip loss arriving { type filter hook input priority 0; }\n" +
			"add chain ip loss leaving { type filter hook output priority 0; }\n"
		for _, p := range n.places() {
			if p.host == h && perMille > 0 {
				rules += fmt.Sprintf("add rule ip loss %s numgen random mod 1000 < %d drop\n", p.rule, perMille)
			}
		}
		for _, p := range dark {
			if p.host == h {
				rules += "add rule ip loss " + p.rule + " drop\n"
			}
		}
		if err := h.run(rules, "nft", "-f", "-"); err != nil {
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
		if err := n.engine.ip("link set eth0 gso_max_segs %d\n", []int{65535, 1}[blackouts%2]); err != nil {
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
