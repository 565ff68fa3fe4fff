package kvevents

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strings"
	"unicode"
)

// maxSourceBytes keeps a Source within a discovery line.
const maxSourceBytes = 512

// A Source is the publisher that discovery or the admin API names for an engine. The zero value is none.
// It can't be an address to listen on, which only a balancer's own configuration may give.
type Source struct {
	Connect string `json:"connect"`
	Replay  string `json:"replay,omitempty"`
	Topic   string `json:"topic,omitempty"`
}

// UnmarshalJSON also takes an address alone, as the configuration does.
func (s *Source) UnmarshalJSON(data []byte) error {
	if bytes.HasPrefix(data, []byte(`"`)) {
		return json.Unmarshal(data, &s.Connect)
	}
	type plain Source
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode((*plain)(s)); err != nil {
		return fmt.Errorf("kv_events takes an address, or connect, replay and topic: %w", err)
	}
	return nil
}

// Validate checks the addresses, and that the source can be written as words on a line.
func (s Source) Validate() error {
	all := s.Connect + s.Replay + s.Topic
	switch {
	case all == "":
		return nil
	case s.Connect == "":
		return errors.New("kv_events needs the address to connect to, such as tcp://:5557")
	case len(all) > maxSourceBytes || strings.ContainsFunc(all, func(r rune) bool { return r == '#' || unicode.IsSpace(r) || !unicode.IsPrint(r) }):
		return fmt.Errorf("kv_events must be at most %d bytes, without spaces or #", maxSourceBytes)
	}
	if err := (Options{Connect: OnHost(s.Connect, "localhost"), Replay: OnHost(s.Replay, "localhost")}).Validate(); err != nil {
		return fmt.Errorf("kv_events: %w", err)
	}
	return nil
}

// OnHost gives an address that leaves out its host, as in tcp://:5557, the engine's.
func OnHost(address, host string) string {
	// The star is how the engine's own configuration writes it.
	for _, start := range []string{"tcp://:", "tcp://*:"} {
		if port, ok := strings.CutPrefix(address, start); ok {
			return "tcp://" + net.JoinHostPort(host, port)
		}
	}
	return address
}
