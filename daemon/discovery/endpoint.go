package discovery

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	// maxEndpoints bounds what one source can add to the fleet.
	maxEndpoints = 4096
	maxLineBytes = 1024
)

// Endpoint is an engine that a source names.
type Endpoint struct {
	URL  string `json:"url"`
	Pool string `json:"pool,omitempty"`
	Role string `json:"role,omitempty"`
	// Source is file, dns or etcd, in a View.
	Source string `json:"-"`
}

// normalizer gives a URL's canonical spelling, or says why it isn't an endpoint's.
type normalizer func(url string) (string, error)

// parseLine reads "URL [pool=NAME] [role=ROLE]", the form of a file's lines and of etcd's values.
func parseLine(line string, normalize normalizer) (Endpoint, error) {
	fields := strings.Fields(line)
	if len(fields) == 0 || len(line) > maxLineBytes || !utf8.ValidString(line) {
		return Endpoint{}, fmt.Errorf("expected URL [pool=NAME] [role=ROLE], in at most %d bytes of UTF-8", maxLineBytes)
	}
	var e Endpoint
	var err error
	if e.URL, err = normalize(fields[0]); err != nil {
		return Endpoint{}, err
	}
	for _, field := range fields[1:] {
		switch key, value, _ := strings.Cut(field, "="); {
		case key == "pool" && value != "" && e.Pool == "":
			e.Pool = value
		case key == "role" && value != "" && e.Role == "":
			e.Role = value
		default:
			return Endpoint{}, fmt.Errorf("unexpected %q: a line has one URL, then at most pool=NAME and role=ROLE", field)
		}
	}
	return e, checkPlace(e.Pool, e.Role)
}

func (e Endpoint) line() string {
	line := e.URL
	if e.Pool != "" {
		line += " pool=" + e.Pool
	}
	if e.Role != "" {
		line += " role=" + e.Role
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
