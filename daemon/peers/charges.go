package peers

import (
	"cmp"
	"maps"
	"slices"

	"warmpath/daemon/peers/wire"
	"warmpath/guards/quota"
)

// charges are this balancer's requests under their tenants' limits.
//
// A tenant's limits span models, so one balancer keeps them all: whoever places the requests of the first
// election. Every other holds a copy of the balances, which lets any of them take over, or go on alone with
// its share of what is left. keeper.go is the other side.
type charges struct {
	node *Node
	open map[uint64]*charge // waiting or admitted, by id
	// balancers is their number as the keeper last counted them.
	balancers int
	// shared counts the requests that were judged by this balancer's share.
	shared uint64
}

// A charge is one request.
type charge struct {
	id      uint64
	account *quota.Account
	demand  quota.Demand
	// told is the keeper that knows of it, if that is another balancer. paid is set once any keeper has charged it.
	told told
	paid bool

	// These are set while it waits for the keeper.
	pass      *quota.Pass
	done      func(quota.Verdict)
	stopTimer func() bool
}

// Admit is the account's Admit, for the fleet. It waits no longer than the budget.
func (n *Node) Admit(account *quota.Account, demand quota.Demand, pass *quota.Pass) quota.Verdict {
	verdict := make(chan quota.Verdict, 1)
	n.Charge(account, demand, pass, func(v quota.Verdict) { verdict <- v })
	return <-verdict
}

// Charge is Admit for callers that can't block. It calls done once.
func (n *Node) Charge(account *quota.Account, demand quota.Demand, pass *quota.Pass, done func(quota.Verdict)) {
	c := &charge{account: account, demand: demand, pass: pass, done: done}
	n.do(func() { n.charges.begin(c) })
}

// keeper leads to the balancer that keeps the tenants' limits.
func (n *Node) keeper() path {
	if len(n.fleet.elections) == 0 {
		return path{route: noLeader}
	}
	return n.pathFor(n.fleet.elections[0])
}

func (s *charges) begin(c *charge) {
	c.id = s.node.newID()
	s.open[c.id] = c
	keeper := s.node.keeper().link
	if keeper == nil {
		s.judgeHere(c)
		return
	}
	c.tell(keeper, false)
	s.watch(c, watchTicks)
}

func (c *charge) tell(keeper *link, admitted bool) {
	d := &c.demand
	c.told = told{keeper, keeper.out}
	keeper.send(&wire.Charge{
		ID: c.id, Tenant: c.account.Name(), PromptTokens: d.PromptTokens, MaxOutputTokens: d.MaxOutputTokens,
		Generates: d.Generates, Low: d.Low, Admitted: admitted, Paid: c.paid,
	})
}

// watch waits out the budget in ticks, as a link does, so that a pause of this process is not the keeper's.
func (s *charges) watch(c *charge, ticks int) {
	n := s.node
	c.stopTimer = n.clock.AfterFunc(n.opts.Budget/watchTicks, func() {
		n.do(func() {
			switch {
			case c.done == nil:
			case ticks > 1:
				s.watch(c, ticks-1)
			default:
				silent := c.told.link
				s.withdraw(c)
				silent.suspect()
			}
		})
	})
}

// withdraw stops waiting for the keeper, which may yet admit the request.
func (s *charges) withdraw(c *charge) {
	c.told.out.send(&wire.Settle{ID: c.id, Cancelled: true})
	// Its answer must not be taken for that to a later message.
	delete(s.open, c.id)
	c.id, c.told = s.node.newID(), told{}
	s.open[c.id] = c
	s.judgeHere(c)
}

// judgeHere goes by the whole of each limit if this balancer is the keeper, and otherwise by its share.
func (s *charges) judgeHere(c *charge) {
	balancers := 1
	if c.paid = s.node.keeper().led; !c.paid {
		balancers = s.sharedAmong()
		s.shared++
	}
	s.answer(c, c.account.Admit(c.demand, balancers, c.pass))
}

// sharedAmong is the most balancers that there is word of.
func (s *charges) sharedAmong() int {
	n := s.node
	addresses := map[string]bool{n.opts.Self.Address: true}
	for _, l := range n.links {
		addresses[l.peer.Address] = true
	}
	return max(s.balancers, n.opts.Ledger.Balancers(), len(addresses))
}

func (s *charges) answer(c *charge, v quota.Verdict) {
	n, done := s.node, c.done
	if c.stopTimer != nil {
		c.stopTimer()
	}
	if v.Refused == quota.None {
		c.pass.Settled = func(tokens int) { n.post(func() { s.settle(c, tokens) }) }
	} else {
		delete(s.open, c.id)
	}
	c.pass, c.done, c.stopTimer = nil, nil, nil
	n.after = append(n.after, func() { done(v) })
}

func (s *charges) settle(c *charge, tokens int) {
	delete(s.open, c.id)
	if c.told.out != nil {
		c.told.out.send(&wire.Settle{ID: c.id, Tokens: tokens})
	}
}

// handle takes a keeper's messages.
func (s *charges) handle(from *link, m wire.Message) {
	n := s.node
	switch m := m.(type) {
	case *wire.Charged:
		if c := s.open[m.ID]; c != nil && c.done != nil {
			s.charged(c, m)
		}
	case *wire.Balance:
		if a := n.opts.Ledger.Account(m.Tenant); a != nil && from == n.keeper().link {
			a.SetUsed(usedOf(m.Used))
		}
	case *wire.Balancers:
		s.balancers = m.Count
	}
}

func (s *charges) charged(c *charge, m *wire.Charged) {
	if m.Declined {
		c.told = told{}
		s.judgeHere(c)
		return
	}
	v := quota.Verdict{Refused: quota.Limit(m.Refused), RetryAfter: m.RetryAfter, Used: usedOf(m.Used)}
	c.account.SetUsed(v.Used)
	if c.paid = v.Refused == quota.None; c.paid {
		c.account.Adopt(c.demand, true, c.pass)
	}
	s.answer(c, v)
}

// followKeeper moves the open requests to a new keeper. One that is only silent goes on counting them.
func (s *charges) followKeeper() {
	keeper := s.node.keeper()
	for _, c := range slices.SortedFunc(maps.Values(s.open), func(a, b *charge) int { return cmp.Compare(a.id, b.id) }) {
		if l := keeper.link; l != nil && c.told == (told{l, l.out}) {
			continue
		}
		if c.done != nil {
			s.withdraw(c)
		}
		if s.open[c.id] == nil || keeper.link == nil && !keeper.led {
			continue
		}
		if c.told.out != nil {
			c.told.out.send(&wire.Settle{ID: c.id, Moved: true})
		}
		if c.told = (told{}); keeper.link != nil {
			c.tell(keeper.link, true)
		}
		c.paid = true
	}
}

func usedOf(u wire.Used) quota.Used {
	return quota.Used{Requests: float64(u.Requests) / 1000, Tokens: float64(u.Tokens) / 1000}
}

func wireUsed(u quota.Used) wire.Used {
	return wire.Used{Requests: uint64(u.Requests * 1000), Tokens: uint64(u.Tokens * 1000)}
}
