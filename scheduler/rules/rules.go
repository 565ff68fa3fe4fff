// Package rules chooses a request's model and pool from the operator's aliases and ordered rules.
package rules

import "slices"

// Rule sends the requests that meet all of its conditions to a pool, or rejects them.
// A condition left at its zero value always holds.
type Rule struct {
	Name string

	// Models are compared with the model after aliases are resolved.
	Models []string
	// Tenants are compared with the tenant of the request's key.
	Tenants []string
	// MinTokens and MaxTokens bound prompt plus requested output tokens, inclusively.
	MinTokens, MaxTokens    int
	Tools, Thinking, Stream *bool
	// Headers must all be present with these values. The value "*" accepts any.
	Headers map[string]string

	// Pool is where a match goes, unless Reject is set.
	Pool string
	// Reject answers a match with 400 and Message.
	Reject  bool
	Message string
}

// Headers gives a request's header by name, in any case, or nil.
type Headers interface {
	Get(name string) []byte
}

// Facts is what rules can see of a request.
type Facts struct {
	Model string
	// Tenant is that of the request's key, and never a header's.
	Tenant string
	// Tokens is prompt plus requested output tokens. It is only trusted when Exact is set.
	Tokens                  int
	Exact                   bool
	Tools, Thinking, Stream bool
	Headers                 Headers
}

// List is an ordered set of rules, of which the first match wins.
type List []Rule

// Match returns the rule that decides a request, or nil if any pool may take it.
//
// An estimated count could be wrong by any amount, so it is taken as large when choosing a pool,
// and it never causes a rejection: if it outgrows a series of ceilings, or falls past one into a
// rejection, the pool with the highest ceiling takes it.
func (l List) Match(f *Facts) *Rule {
	var largest *Rule
	ceilings := 0
	for i := range l {
		r := &l[i]
		if !r.fitsApartFromTokens(f) {
			continue
		}
		switch {
		case f.Exact:
			if f.Tokens >= r.MinTokens && (r.MaxTokens == 0 || f.Tokens <= r.MaxTokens) {
				return r
			}
		case r.Reject && r.countsTokens():
		case r.Reject && largest != nil:
			return largest
		case r.MaxTokens > 0:
			ceilings++
			if largest == nil || r.MaxTokens > largest.MaxTokens {
				largest = r
			}
		default:
			return r
		}
	}
	if ceilings > 1 {
		return largest
	}
	return nil
}

// CountsTokens reports whether some rule for the model depends on the token count.
func (l List) CountsTokens(model string) bool {
	for i := range l {
		if l[i].countsTokens() && l[i].covers(model) {
			return true
		}
	}
	return false
}

func (r *Rule) countsTokens() bool { return r.MinTokens > 0 || r.MaxTokens > 0 }

func (r *Rule) covers(model string) bool {
	return len(r.Models) == 0 || slices.Contains(r.Models, model)
}

func (r *Rule) fitsApartFromTokens(f *Facts) bool {
	if !r.covers(f.Model) || !allows(r.Tools, f.Tools) || !allows(r.Thinking, f.Thinking) || !allows(r.Stream, f.Stream) {
		return false
	}
	if len(r.Tenants) > 0 && !slices.Contains(r.Tenants, f.Tenant) {
		return false
	}
	for name, want := range r.Headers {
		got := f.Headers.Get(name)
		if got == nil || (want != "*" && want != string(got)) {
			return false
		}
	}
	return true
}

func allows(want *bool, got bool) bool { return want == nil || *want == got }
