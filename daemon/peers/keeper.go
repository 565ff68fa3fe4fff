package peers

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"warmpath/daemon/peers/wire"
	"warmpath/guards/quota"
)

// maxPasses bounds the requests that one follower can have counted.
const maxPasses = 1 << 18

// A tab is what the keeper of the tenants' limits holds for one follower. It ends with the session.
type tab struct {
	out    *outbox
	passes map[uint64]*quota.Pass // by id
	// What the follower was last told: the balances as of that time, and the number of balancers.
	balancesAt time.Duration
	balancers  int
}

func (t *tab) charge(ledger *quota.Ledger, m *wire.Charge) error {
	if t.passes[m.ID] != nil || len(t.passes) >= maxPasses {
		return fmt.Errorf("a charge repeats an id, or is one more than %d", maxPasses)
	}
	account, pass := ledger.Account(m.Tenant), &quota.Pass{Guest: true}
	demand := quota.Demand{PromptTokens: m.PromptTokens, MaxOutputTokens: m.MaxOutputTokens, Generates: m.Generates, Low: m.Low}
	switch known := account != nil && account.Limited(); {
	case !known && !m.Admitted:
		t.out.send(&wire.Charged{ID: m.ID, Declined: true})
	case !known:
	case m.Admitted:
		account.Adopt(demand, m.Paid, pass)
		t.passes[m.ID] = pass
	default:
		v := account.Admit(demand, 1, pass)
		if v.Refused == quota.None {
			t.passes[m.ID] = pass
		}
		t.out.send(&wire.Charged{ID: m.ID, Refused: uint8(v.Refused), RetryAfter: v.RetryAfter, Used: wireUsed(v.Used)})
	}
	return nil
}

func (t *tab) settle(m *wire.Settle) {
	pass := t.passes[m.ID]
	delete(t.passes, m.ID)
	switch {
	case pass == nil:
	case m.Cancelled:
		pass.Cancel()
	case m.Moved:
		pass.Drop()
	default:
		pass.Settle(m.Tokens)
	}
}

func (t *tab) close() {
	for _, pass := range t.passes {
		pass.Drop()
	}
	clear(t.passes)
}

// tellBalances keeps the followers' copies up to date, if this balancer is the keeper.
func (n *Node) tellBalances() {
	if !n.keeper().led {
		return
	}
	// The two processes of an upgrade are one balancer.
	addresses := map[string]bool{n.opts.Self.Address: true}
	greeted := slices.DeleteFunc(slices.Clone(n.sessions), func(s *session) bool { return s.follower.ID == "" })
	for _, s := range greeted {
		addresses[s.follower.Address] = true
	}
	n.charges.balancers = len(addresses)
	for _, s := range greeted {
		t := &s.tab
		if t.balancers != len(addresses) {
			t.balancers = len(addresses)
			t.out.send(&wire.Balancers{Count: t.balancers})
		}
		var used map[string]quota.Used
		used, t.balancesAt = n.opts.Ledger.UsedSince(t.balancesAt)
		for _, tenant := range slices.Sorted(maps.Keys(used)) {
			t.out.send(&wire.Balance{Tenant: tenant, Used: wireUsed(used[tenant])})
		}
	}
}
