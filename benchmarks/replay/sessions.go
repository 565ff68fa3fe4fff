package replay

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"time"

	"warmpath/scheduler/prefix"
)

const (
	sessionBlockTokens = 256

	// A closed loop warms up for a fifth of its time, which is DefaultDuration unless the Run says otherwise.
	DefaultDuration = 5 * time.Hour
	warmUpShare     = 5
	// maxClients bounds the conversations that are live at once.
	maxClients = 1 << 14
)

// A Turn is one request of a conversation that is played in a closed loop.
type Turn struct {
	Think  float64  `json:"think"` // seconds since the last answer
	Input  int      `json:"in"`
	Output int      `json:"out"`
	Runs   [][2]int `json:"blocks"` // of block ids, as the first and a count
}

// isSessions reports whether the first line of a .jsonl file is a conversation.
func isSessions(data []byte) bool {
	var line struct{ Turns json.RawMessage }
	return json.NewDecoder(bytes.NewReader(data)).Decode(&line) == nil && line.Turns != nil
}

func (t *Trace) addSessions(data []byte) error {
	t.BlockTokens = sessionBlockTokens
	decoder := json.NewDecoder(bytes.NewReader(data))
	for n := 1; ; n++ {
		var line struct{ Turns []Turn }
		err := decoder.Decode(&line)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = checkTurns(line.Turns)
		}
		if err != nil {
			return fmt.Errorf("conversation %d: %w", n, err)
		}
		t.Conversations = append(t.Conversations, line.Turns)
	}
}

func checkTurns(turns []Turn) error {
	if len(turns) == 0 {
		return errors.New("it has no turns")
	}
	for n, turn := range turns {
		blocks := 0
		for _, run := range turn.Runs {
			if run[1] < 0 || run[1] > maxTokens {
				return fmt.Errorf("turn %d: a run of %d blocks is out of range", n+1, run[1])
			}
			blocks += run[1]
		}
		if err := checkLengths(turn.Input, turn.Output, blocks, sessionBlockTokens); err != nil {
			return fmt.Errorf("turn %d: %w", n+1, err)
		}
	}
	return nil
}

// A population hands out the conversations of a closed loop, in a seeded shuffle that repeats.
type population struct {
	conversations [][]Turn
	random        *rand.Rand
	order         []int
	started       uint64
}

// A client plays one conversation after another.
type client struct {
	start time.Duration // of its first turn
	turns []Turn        // those left, the present one first
	scope uint64        // sets this playing of the conversation apart from every other
	sent  uint64
}

// newPopulation makes as many clients as it takes for their mean prompts to fill the fleet's cache load
// times. Each begins at a turn drawn from all turns, so the mix of lengths is steady from the start.
func newPopulation(trace *Trace, run Run) (*population, []*client) {
	p := &population{conversations: trace.Conversations, random: rand.New(rand.NewPCG(run.Seed, 7))}
	var rests [][]Turn
	var prompts, cache float64
	for _, turns := range trace.Conversations {
		for i, turn := range turns {
			rests = append(rests, turns[i:])
			prompts += float64(turn.Input)
		}
	}
	for i := range run.size() {
		cache += float64(run.engine(i).CacheTokens)
	}
	count := int(min(max(math.Round(run.ClosedLoop*cache*float64(len(rests))/prompts), 1), maxClients))
	window := min(agentStartWindow, run.duration()/warmUpShare)
	clients := make([]*client, count)
	for i := range clients {
		p.started++
		clients[i] = &client{start: window / time.Duration(count) * time.Duration(i), turns: rests[p.random.IntN(len(rests))], scope: p.started}
	}
	return p, clients
}

// advance moves a client past the turn that has been answered, and returns the pause before its next.
func (p *population) advance(c *client) time.Duration {
	c.turns = c.turns[1:]
	if len(c.turns) == 0 {
		if len(p.order) == 0 {
			p.order = p.random.Perm(len(p.conversations))
		}
		p.started++
		c.turns, c.scope, p.order = p.conversations[p.order[0]], p.started, p.order[1:]
	}
	return time.Duration(min(max(c.turns[0].Think, 0), agentMaxPause.Seconds()) * 1e9)
}

// request is the client's present turn.
func (c *client) request() *Request {
	turn := c.turns[0]
	c.sent++
	r := &Request{PromptTokens: turn.Input, OutputTokens: max(turn.Output, 1), tail: prefix.Mix(c.scope, c.sent)}
	r.Blocks = make([]uint64, 0, turn.Input/sessionBlockTokens+1)
	hash := prefix.Mix(c.scope, 0)
	for _, run := range turn.Runs {
		for i := range run[1] {
			hash = prefix.Mix(hash, uint64(run[0]+i))
			r.Blocks = append(r.Blocks, hash)
		}
	}
	r.Blocks = r.Blocks[:min(len(r.Blocks), (turn.Input+sessionBlockTokens-1)/sessionBlockTokens)]
	return r
}
