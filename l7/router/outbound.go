package router

import (
	"warmpath/l7/dialect"
	"warmpath/l7/openai"
)

// bodyFor restates the request as one member's make needs it. Most need no edit, and so no copy.
func (p *Plan) bodyFor(m *member) []byte {
	body, c, d := p.commonBody, &p.choice, &p.decoded
	if !d.IsJSON {
		return body
	}
	var edits []openai.Edit
	if c.model.Parent != "" {
		edits = m.dialect.AdapterEdits(p.Route, d, m.adapterBase(c), c.name)
	}
	if m.Target.Rank != "" && m.dialect.RankKey != nil {
		if key := m.dialect.RankKey(p.Route); key != "" {
			edits = append(edits, openai.Edit{Key: key, Value: []byte(m.Target.Rank)})
		}
	}
	if p.hasClass {
		edits = append(edits, m.dialect.PriorityEdits(&m.Flags, p.ask.Priority, p.Route, d)...)
	}
	if d.ModelInOtherCase != "" && m.dialect.FoldsKeys && c.name != "" {
		// The engine takes the last such key, and a key that the body lacks is added at its end.
		body = openai.Rewrite(body, openai.Edit{Key: "model"})
		edits = append(edits, openai.Edit{Key: "model", Value: openai.Quote(c.name)})
	}
	if edits == nil {
		return body
	}
	return openai.Rewrite(body, edits...)
}

// adapterBase is this member's name for the base model of the chosen adapter.
func (m *member) adapterBase(c *choice) string {
	if parent := m.listed[c.name].Parent; parent != "" {
		return parent
	}
	return c.model.Parent
}

// HasClass reports whether a key or a header has given the request a priority class. If so, the client's own
// dialect.PriorityHeader must go no further.
func (p *Plan) HasClass() bool { return p.hasClass }

// HeaderPriority is the value of dialect.PriorityHeader for a member, if it is to get one.
func (p *Plan) HeaderPriority(m *Member) (value int64, ok bool) {
	if !p.hasClass || !m.Make.Dialect().ReadsPriorityHeader {
		return 0, false
	}
	return dialect.HeaderPriority(p.ask.Priority, p.header("x-vllm-priority"), &p.decoded), true
}
