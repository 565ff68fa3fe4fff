package peers_test

import (
	"encoding/binary"
	"fmt"
	"strings"
	"testing"

	"warmpath/daemon/peers"
	"warmpath/daemon/peers/wire"
	"warmpath/guards/quota"
)

// A recorder is a Conn whose other end is the test.
type recorder struct {
	got    []wire.Message
	closed error
}

func (r *recorder) Close(cause error) { r.closed = cause }

func (r *recorder) Send(frame []byte) {
	_ = wire.Decode(frame, func(m wire.Message) error {
		r.got = append(r.got, m)
		return nil
	})
}

func frameOf(messages ...wire.Message) (frame []byte) {
	for _, m := range messages {
		frame = wire.Append(frame, m)
	}
	return frame
}

var hello = &wire.Hello{Version: wire.Version, From: "the test"}

// messagesOfARequest is all that three balancers say to each other for one request.
func messagesOfARequest(t *testing.T) []wire.Message {
	c, b := newCluster(t, setup{balancers: 3, engines: 2})
	var r recorder
	c.network.Tap = func(frame []byte) { r.Send(append([]byte(nil), frame...)) }
	b[2].serve(b[2].chat(0))
	return r.got
}

func TestABreachOfTheProtocolEndsTheLinkAndItsLeases(t *testing.T) {
	var ask wire.Ask
	for _, m := range messagesOfARequest(t) {
		if m, ok := m.(*wire.Ask); ok {
			ask = *m
		}
	}
	for want, frame := range map[string][]byte{
		"must be a Hello":       frameOf(&ask),
		"follower version 2":    frameOf(&wire.Hello{Version: 2, From: "the test"}),
		"must come once":        frameOf(hello, &ask, hello),
		"peers.advertise":       frameOf(&wire.Hello{Version: wire.Version, From: "process-0"}),
		"id is in use":          frameOf(hello, &ask, &ask),
		"chain of block hashes": frameOf(hello, &ask, &wire.Hold{ID: 99, Request: wire.Request{Chain: []byte("text")}}),
		"list of candidates":    frameOf(hello, &ask, &wire.Ask{ID: 99, Request: wire.Request{Candidates: []byte{1}}}),
		"cut short":             append(frameOf(hello, &ask), 0x32, 0x7f),
	} {
		t.Run(want, func(t *testing.T) {
			_, b := newCluster(t, setup{balancers: 1, engines: 2})
			var r recorder
			b[0].Node.Accept(&r).Receive(frame)
			if s := b[0].Node.Status(); !strings.Contains(fmt.Sprint(r.closed), want) || s.Followers != 0 || s.Guests != 0 {
				t.Errorf("closed with %v, leaving %+v", r.closed, s)
			}
		})
	}
}

// scriptedLeader gives a follower whose leader is the test.
func scriptedLeader(t *testing.T) (*cluster, *balancer, peers.Receiver) {
	c, b := newCluster(t, setup{balancers: 1, engines: 2})
	var receiver peers.Receiver
	follower := b[0]
	follower.Node.Close()
	follower.Node = peers.New(peers.Options{Self: follower.Peer, Scheduler: follower.scheduler, Ledger: follower.ledger, Clock: follower.Host,
		Dial: func(_ string, r peers.Receiver) peers.Conn {
			receiver = r
			return new(recorder)
		}})
	follower.Node.UpdateFleet([]peers.Member{{Endpoint: follower.endpoints[0], Models: []string{model}}}, nil)
	follower.Node.SetLines(map[string]peers.Line{model: {Leader: peers.Peer{ID: "the test", Address: "test"}}})
	return c, follower, receiver
}

func TestALeaderThatBreaksTheProtocolIsLeft(t *testing.T) {
	for want, m := range map[string]wire.Message{
		"version 2":     &wire.Welcome{Version: 2},
		"no candidate":  &wire.Grant{ID: 2, Endpoint: 12345},
		"not asked for": &wire.Affinity{Data: []byte("unwanted")},
	} {
		t.Run(want, func(t *testing.T) {
			c, follower, leader := scriptedLeader(t)
			leader.Receive(frameOf(&wire.Welcome{Version: wire.Version}, &wire.Pong{}))
			a := follower.send(follower.chat(0), errWaiting)
			leader.Receive(frameOf(m))
			if c.want(nil, a); !strings.Contains(fmt.Sprint(follower.election().Trouble), want) {
				t.Errorf("got %+v", follower.election())
			}
		})
	}
}

// Whatever a peer sends, in either direction, nothing panics, each request is answered, and no count is left.
func FuzzNode(f *testing.F) {
	request := wire.Request{PromptTokens: 1 << 30, Class: 200, Streamed: true, MayTrial: true, HasSession: true}
	f.Add(frameOf(&wire.Ask{ID: 1, Request: request}, &wire.Ask{ID: 2, Request: request}, &wire.FirstToken{ID: 1}, &wire.End{ID: 1, How: 77}))
	f.Add(frameOf(&wire.Hold{ID: 1, PredictedTokens: 9, Age: 1 << 50, Request: request}, &wire.Explain{ID: 2, Request: request}, &wire.Withdraw{ID: 1}))
	f.Add(frameOf(&wire.Fetch{Offset: 1 << 20}, &wire.Queued{ID: 2}, &wire.Refuse{ID: 2, Reason: 99}, &wire.Grant{ID: 2, Affinity: 99}))
	f.Add(frameOf(&wire.Charge{ID: 1, Tenant: "a", PromptTokens: 9}, &wire.Charge{ID: 2, Tenant: "a", Admitted: true}, &wire.Settle{ID: 1, Tokens: 1 << 30}))
	f.Add(frameOf(&wire.Balancers{Count: 1 << 30}, &wire.Balance{Tenant: "a", Used: wire.Used{Tokens: 1 << 63}}, &wire.Charged{ID: 3, Refused: 99}))
	f.Fuzz(func(t *testing.T, frame []byte) {
		c, follower, leader := scriptedLeader(t)
		var known []byte
		_ = wire.Decode(frame, func(m wire.Message) error {
			known = wire.Append(known, nameEndpoint(m, follower.endpoints[0].Hash()))
			return nil
		})
		leader.Receive(frameOf(&wire.Welcome{Version: wire.Version}, &wire.Pong{}))
		follower.submit(follower.chat(0))
		follower.endpoints[0].SetLimit(1)
		follower.ledger.Configure(map[string]quota.Limits{"a": {OpenRequests: 2, TokensPerMinute: 1000}}, 0)
		account, pass, verdicts := follower.ledger.Account("a"), new(quota.Pass), 0
		follower.Node.Charge(account, quota.Demand{PromptTokens: 10}, pass, func(quota.Verdict) { verdicts++ })
		session := follower.Node.Accept(new(recorder))
		for _, frame := range [][]byte{frameOf(hello), known, frame} {
			session.Receive(frame)
			leader.Receive(frame)
			c.pass(latency)
		}
		session.Closed(nil)
		c.pass(longestWait)
		pass.Settle(0)
		account.Adopt(quota.Demand{}, true, new(quota.Pass)) // With this, one more open request would reach the limit.
		if account.SetUsed(quota.Used{}); verdicts != 1 || account.Open() != 1 || account.Check(quota.Demand{}).Refused != quota.None {
			t.Errorf("the charge got %d verdicts, and leaves %+v", verdicts, account.Check(quota.Demand{}))
		}
	})
}

// nameEndpoint has a message name a real endpoint, whose hash a fuzzer would never find.
func nameEndpoint(m wire.Message, hash uint64) wire.Message {
	list := binary.LittleEndian.AppendUint64(nil, hash)
	switch m := m.(type) {
	case *wire.Ask:
		m.Candidates = list
	case *wire.Hold:
		m.Candidates = list
	case *wire.Explain:
		m.Candidates = list
	case *wire.Grant:
		m.Endpoint = hash
	case *wire.Fetch:
		m.Endpoint = hash
	}
	return m
}
