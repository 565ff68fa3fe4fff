package wire

import (
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"warmpath/scheduler/prefix"
)

// newMessage returns nil for a kind that this build doesn't know.
func newMessage(kind protowire.Number) Message {
	switch kind {
	case 1:
		return new(Hello)
	case 2:
		return new(Welcome)
	case 3:
		return new(Ping)
	case 4:
		return new(Pong)
	case 5:
		return new(Beat)
	case 6:
		return new(Ask)
	case 7:
		return new(Queued)
	case 8:
		return new(Grant)
	case 9:
		return new(Refuse)
	case 10:
		return new(Withdraw)
	case 11:
		return new(Hold)
	case 12:
		return new(FirstToken)
	case 13:
		return new(End)
	case 14:
		return new(Explain)
	case 15:
		return new(Explained)
	case 16:
		return new(Fetch)
	case 17:
		return new(Affinity)
	case 18:
		return new(Charge)
	case 19:
		return new(Charged)
	case 20:
		return new(Settle)
	case 21:
		return new(Balance)
	case 22:
		return new(Balancers)
	}
	return nil
}

// Hello is a follower's first message. From and To are the ids of processes.
type Hello struct {
	Version  int
	From, To string
	// Address is the follower's own, which it shares with the other process of an upgrade.
	Address string
	// Budget is how long the follower bears silence.
	Budget time.Duration
}

func (*Hello) kind() protowire.Number { return 1 }
func (m *Hello) fields(c *codec) {
	c.count(1, &m.Version)
	c.name(2, &m.From)
	c.name(3, &m.To)
	c.name(4, &m.Address)
	c.duration(5, &m.Budget)
}

// Welcome accepts a Hello.
type Welcome struct{ Version int }

func (*Welcome) kind() protowire.Number { return 2 }
func (m *Welcome) fields(c *codec)      { c.count(1, &m.Version) }

// Ping renews a follower's leases, and asks for a Pong. One at a time is unanswered.
type Ping struct{}

func (*Ping) kind() protowire.Number { return 3 }
func (*Ping) fields(*codec)          {}

// Pong shows that all that came before the Ping has been handled.
type Pong struct{}

func (*Pong) kind() protowire.Number { return 4 }
func (*Pong) fields(*codec)          {}

// Beat tells a follower whose requests wait that the leader still runs.
type Beat struct{}

func (*Beat) kind() protowire.Number { return 5 }
func (*Beat) fields(*codec)          {}

// A Request is all that a leader learns of one: sizes, hashes and the names that its queue goes by.
// It takes the fields from 16 up in the messages that have one. scheduler.Request describes them.
type Request struct {
	Chain, TokenChain []byte // as package prefix encodes them
	// Candidates holds each endpoint's hash, as 8 little-endian bytes.
	Candidates []byte

	PromptTokens, MaxOutputTokens int
	Model, Adapter, Tenant, Pool  string
	Class                         uint8 // the priority, from 0 for low
	Session, Conversation         uint64
	Waited                        time.Duration

	HasSession, SharedName, HasMedia, Streamed, DecodeOnly, ByLoad bool
	NoWait, NoCacheWait, MayTrial, ReadyOnly                       bool
}

func (m *Request) fields(c *codec) {
	c.bytes(16, &m.Chain, prefix.MaxEncodedBytes)
	c.bytes(17, &m.TokenChain, prefix.MaxEncodedBytes)
	c.bytes(18, &m.Candidates, 8*MaxCandidates)
	c.count(19, &m.PromptTokens)
	c.count(20, &m.MaxOutputTokens)
	c.name(21, &m.Model)
	c.name(22, &m.Adapter)
	c.name(23, &m.Tenant)
	c.name(24, &m.Pool)
	number(c, 25, &m.Class, 255)
	c.id(26, &m.Session)
	c.id(27, &m.Conversation)
	c.duration(28, &m.Waited)
	c.flag(29, &m.HasSession)
	c.flag(30, &m.SharedName)
	c.flag(31, &m.HasMedia)
	c.flag(32, &m.Streamed)
	c.flag(33, &m.DecodeOnly)
	c.flag(34, &m.ByLoad)
	c.flag(35, &m.NoWait)
	c.flag(36, &m.NoCacheWait)
	c.flag(37, &m.MayTrial)
	c.flag(38, &m.ReadyOnly)
}

// Ask wants a place for a request. It is answered at once with Grant, Refuse or Queued.
// The follower chooses the ID, which names the request in all that follows.
type Ask struct {
	ID uint64
	Request
}

func (*Ask) kind() protowire.Number { return 6 }
func (m *Ask) fields(c *codec) {
	c.id(1, &m.ID)
	m.Request.fields(c)
}

// Queued says that a Grant or a Refuse will come later.
type Queued struct{ ID uint64 }

func (*Queued) kind() protowire.Number { return 7 }
func (m *Queued) fields(c *codec)      { c.id(1, &m.ID) }

// Grant gives a request its place, until End or the end of the link.
type Grant struct {
	ID, Endpoint                uint64
	Warmest                     uint64 // the endpoint that has BestTokens, if it is another
	Affinity                    uint8  // a scheduler.Affinity
	PredictedTokens, BestTokens int
	CacheWait                   time.Duration
}

func (*Grant) kind() protowire.Number { return 8 }
func (m *Grant) fields(c *codec) {
	c.id(1, &m.ID)
	c.id(2, &m.Endpoint)
	number(c, 3, &m.Affinity, 255)
	c.count(4, &m.PredictedTokens)
	c.count(5, &m.BestTokens)
	c.duration(6, &m.CacheWait)
	c.id(7, &m.Warmest)
}

// A Reason is why a request gets no place.
type Reason uint8

// The reasons. Declined, like any that the follower doesn't know, leaves the request to the follower.
const (
	Declined Reason = iota
	Recalled
	NoRoom
	QueueFull
	QueueTimeout
	Overloaded
)

// Refuse ends an Ask without a place.
type Refuse struct {
	ID         uint64
	Reason     Reason
	RetryAfter time.Duration
}

func (*Refuse) kind() protowire.Number { return 9 }
func (m *Refuse) fields(c *codec) {
	c.id(1, &m.ID)
	number(c, 2, &m.Reason, 255)
	c.duration(3, &m.RetryAfter)
}

// Withdraw takes an Ask back, and returns its place unused if a Grant is on its way.
type Withdraw struct {
	ID         uint64
	ClientLeft bool
}

func (*Withdraw) kind() protowire.Number { return 10 }
func (m *Withdraw) fields(c *codec) {
	c.id(1, &m.ID)
	c.flag(2, &m.ClientLeft)
}

// Hold reports a place that another scheduler gave, Age ago. Its one candidate is that place.
type Hold struct {
	ID              uint64
	PredictedTokens int
	Age             time.Duration
	Prefilled       bool
	Request
}

func (*Hold) kind() protowire.Number { return 11 }
func (m *Hold) fields(c *codec) {
	c.id(1, &m.ID)
	c.count(2, &m.PredictedTokens)
	c.duration(3, &m.Age)
	c.flag(4, &m.Prefilled)
	m.Request.fields(c)
}

// FirstToken reports the end of a prefill. Late marks a report that may have been delayed.
type FirstToken struct {
	ID   uint64
	Late bool
}

func (*FirstToken) kind() protowire.Number { return 12 }
func (m *FirstToken) fields(c *codec) {
	c.id(1, &m.ID)
	c.flag(2, &m.Late)
}

// An Ending is how a request gave up its place.
type Ending uint8

// The endings. One that the leader doesn't know counts as Dropped.
const (
	Dropped Ending = iota
	Served
	Abandoned
	Failed
	Unsent
)

// End gives up a place. PromptTokens is zero if the engine reported no usage.
type End struct {
	ID                                       uint64
	How                                      Ending
	PromptTokens, CachedTokens, OutputTokens int
}

func (*End) kind() protowire.Number { return 13 }
func (m *End) fields(c *codec) {
	c.id(1, &m.ID)
	number(c, 2, &m.How, 255)
	c.count(3, &m.PromptTokens)
	c.count(4, &m.CachedTokens)
	c.count(5, &m.OutputTokens)
}

// Explain asks what an Ask would get, and reserves nothing.
type Explain struct {
	ID uint64
	Request
}

func (*Explain) kind() protowire.Number { return 14 }
func (m *Explain) fields(c *codec) {
	c.id(1, &m.ID)
	m.Request.fields(c)
}

// Explained holds a scheduler.Explanation, or nothing if the leader would decline the request.
type Explained struct {
	ID   uint64
	JSON []byte
}

func (*Explained) kind() protowire.Number { return 15 }
func (m *Explained) fields(c *codec) {
	c.id(1, &m.ID)
	c.bytes(2, &m.JSON, MaxDataBytes)
}

// Fetch asks for the next piece of what an endpoint is believed to have cached. Offset 0 begins anew.
type Fetch struct {
	Endpoint uint64
	Offset   int
}

func (*Fetch) kind() protowire.Number { return 16 }
func (m *Fetch) fields(c *codec) {
	c.id(1, &m.Endpoint)
	c.count(2, &m.Offset)
}

// Affinity answers a Fetch with a piece of the endpoint's ExportAffinity.
type Affinity struct {
	Data []byte
	More bool
}

func (*Affinity) kind() protowire.Number { return 17 }
func (m *Affinity) fields(c *codec) {
	c.bytes(1, &m.Data, MaxDataBytes)
	c.flag(2, &m.More)
}
