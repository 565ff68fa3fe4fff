package router

import (
	"strings"

	"github.com/zeebo/xxh3"

	"warmpath/scheduler/prefix"
)

// maxLoggedBytes bounds a name that a client gives and the log repeats.
const maxLoggedBytes = 128

// conversationHeaders are Claude Code's, Codex's, and that of Codex's older versions.
var conversationHeaders = [...]string{"x-claude-code-session-id", "session-id", "session_id"}

// conversationName is the name that a client gives its conversation without being told to.
type conversationName struct {
	// hash is zero if it gives none.
	hash uint64
	// shared is set if many conversations may have the name.
	shared bool
}

// nameConversation also returns the name's text, for the log.
func (p *Plan) nameConversation() (conversationName, string) {
	for _, header := range conversationHeaders {
		if name := p.request.Head.Header.Get(header); len(name) > 0 {
			return conversationName{hash: xxh3.Hash(name)}, string(name[:min(len(name), maxLoggedBytes)])
		}
	}
	name, shared := p.decoded.ConversationName()
	if name == "" {
		return conversationName{}, ""
	}
	return conversationName{xxh3.HashString(name), shared}, logged(name)
}

// logged copies the start of a name out of the body.
func logged(name string) string { return strings.Clone(name[:min(len(name), maxLoggedBytes)]) }

// askedModel is the model as the client named it. Mostly that is the chosen name, which needs no copy.
// A name that leads to no model is left out, because it could be any text at all.
func (p *Plan) askedModel() string {
	if p.choice.model == nil {
		return ""
	}
	asked := p.decoded.Model
	if asked == p.choice.name && len(asked) <= maxLoggedBytes {
		return p.choice.name
	}
	return logged(asked)
}

// conversation identifies the conversation for a canary.
func (p *Plan) conversation() uint64 {
	if session := p.header(p.view.SessionHeader); len(session) > 0 {
		p.chain.Reset()
		_, _ = p.chain.Write(session)
		return p.chain.Chain().Sum()
	}
	switch {
	case p.named.hash == 0:
		return p.decoded.Conversation(&p.chain)
	case p.named.shared:
		// By the name alone, a whole application could land on the canary.
		return prefix.Mix(p.named.hash, p.decoded.Conversation(&p.chain))
	}
	return p.named.hash
}
