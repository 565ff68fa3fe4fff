package wire

import (
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

// Charge asks the keeper of the tenants' limits to admit a request, and is answered with Charged.
// quota.Demand describes the request. The follower chooses the ID.
type Charge struct {
	ID                            uint64
	Tenant                        string
	PromptTokens, MaxOutputTokens int
	Generates, Low                bool
	// Admitted reports a request that is open already, and gets no answer. Paid is set if an earlier
	// keeper has charged it.
	Admitted, Paid bool
}

func (*Charge) kind() protowire.Number { return 18 }
func (m *Charge) fields(c *codec) {
	c.id(1, &m.ID)
	c.name(2, &m.Tenant)
	c.count(3, &m.PromptTokens)
	c.count(4, &m.MaxOutputTokens)
	c.flag(5, &m.Generates)
	c.flag(6, &m.Low)
	c.flag(7, &m.Admitted)
	c.flag(8, &m.Paid)
}

// Used is how much of a tenant's limits per minute has yet to refill, in thousandths.
// It takes the fields from 16 up in the messages that have one.
type Used struct{ Requests, Tokens uint64 }

func (m *Used) fields(c *codec) {
	c.id(16, &m.Requests)
	c.id(17, &m.Tokens)
}

// Charged answers a Charge. Declined leaves a tenant that the keeper has no limits for to the follower.
type Charged struct {
	ID         uint64
	Declined   bool
	Refused    uint8 // a quota.Limit
	RetryAfter time.Duration
	Used
}

func (*Charged) kind() protowire.Number { return 19 }
func (m *Charged) fields(c *codec) {
	c.id(1, &m.ID)
	c.flag(2, &m.Declined)
	number(c, 3, &m.Refused, 255)
	c.duration(4, &m.RetryAfter)
	m.Used.fields(c)
}

// Settle ends a charge, with the tokens that its request used. Cancelled undoes it instead, and Moved
// lets it stand, since another keeper will hear of its end.
type Settle struct {
	ID               uint64
	Tokens           int
	Cancelled, Moved bool
}

func (*Settle) kind() protowire.Number { return 20 }
func (m *Settle) fields(c *codec) {
	c.id(1, &m.ID)
	c.count(2, &m.Tokens)
	c.flag(3, &m.Cancelled)
	c.flag(4, &m.Moved)
}

// Balance tells a follower what a tenant has used on all balancers.
type Balance struct {
	Tenant string
	Used
}

func (*Balance) kind() protowire.Number { return 21 }
func (m *Balance) fields(c *codec) {
	c.name(1, &m.Tenant)
	m.Used.fields(c)
}

// Balancers tells a follower among how many the limits must be divided if the keeper is lost.
type Balancers struct{ Count int }

func (*Balancers) kind() protowire.Number { return 22 }
func (m *Balancers) fields(c *codec)      { c.count(1, &m.Count) }
