package discovery

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"warmpath/daemon/kvevents"
)

const (
	// maxEndpoints bounds what one source can add to the fleet.
	maxEndpoints = 4096
	maxLineBytes = 1024
)

// Endpoint is an engine that a source names.
type Endpoint struct {
	URL      string          `json:"url"`
	Pool     string          `json:"pool,omitempty"`
	Role     string          `json:"role,omitempty"`
	KVEvents kvevents.Source `json:"kv_events,omitzero"`
	// Ranks is 0 where the source doesn't say. Only Kubernetes does.
	Ranks int `json:"ranks,omitempty"`
	// Source is file, dns, etcd or kubernetes, in a View.
	Source string `json:"-"`
}

// normalizer gives a URL's canonical spelling, or says why it isn't an endpoint's.
type normalizer func(url string) (string, error)

const lineForm = "URL [pool=NAME] [role=ROLE] [kv_events=ADDRESS] [kv_replay=ADDRESS] [kv_topic=TOPIC]"

type option struct {
	key   string
	value *string
}

func (e *Endpoint) options() []option {
	events := &e.KVEvents
	return []option{{"pool", &e.Pool}, {"role", &e.Role}, {"kv_events", &events.Connect}, {"kv_replay", &events.Replay}, {"kv_topic", &events.Topic}}
}

// parseLine reads lineForm, the form of a file's lines and of etcd's values.
func parseLine(line string, normalize normalizer) (Endpoint, error) {
	fields := strings.Fields(line)
	if len(fields) == 0 || len(line) > maxLineBytes || !utf8.ValidString(line) {
		return Endpoint{}, fmt.Errorf("expected %s, in at most %d bytes of UTF-8", lineForm, maxLineBytes)
	}
	var e Endpoint
	var err error
	if e.URL, err = normalize(fields[0]); err != nil {
		return Endpoint{}, err
	}
	options := e.options()
	for _, field := range fields[1:] {
		key, value, _ := strings.Cut(field, "=")
		i := slices.IndexFunc(options, func(o option) bool { return o.key == key })
		if i < 0 || value == "" || *options[i].value != "" {
			return Endpoint{}, fmt.Errorf("unexpected %q: a line is %s", field, lineForm)
		}
		*options[i].value = value
	}
	return e, errors.Join(checkPlace(e.Pool, e.Role), e.KVEvents.Validate())
}

func (e Endpoint) line() string {
	line := e.URL
	for _, o := range e.options() {
		if *o.value != "" {
			line += " " + o.key + "=" + *o.value
		}
	}
	return line
}

func checkPlace(pool, role string) error {
	if role != "" && role != "prefill" && role != "decode" && role != "both" {
		return fmt.Errorf("role %q is unknown; use prefill, decode or both", role)
	}
	odd := func(r rune) bool { return unicode.IsSpace(r) || !unicode.IsPrint(r) || strings.ContainsRune(`"',;`, r) }
	if strings.ContainsFunc(pool, odd) {
		return fmt.Errorf("pool %q must be one word, without quotes or commas", pool)
	}
	return nil
}
