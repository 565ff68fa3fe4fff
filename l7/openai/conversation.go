package openai

import "strings"

// ConversationName is the name that the body gives its conversation, or "". It may alias the body.
// shared is set for a prompt_cache_key: Codex has one for each conversation, but other clients give
// the same to every request that starts alike.
func (r *Request) ConversationName() (name string, shared bool) {
	if metadata := r.fields[fieldMetadata]; metadata != nil {
		user, _ := text(member(metadata, "user_id"))
		if session := sessionOfUser(user); session != "" {
			return session, false
		}
	}
	name, _ = text(r.fields[fieldCacheKey])
	return name, name != ""
}

// sessionOfUser finds the session in Claude Code's user id, which is a JSON object, or in its older
// versions user_DEVICE_account_ACCOUNT_session_SESSION. The rest identifies a person, and is not used.
func sessionOfUser(user string) (session string) {
	if strings.HasPrefix(user, "{") {
		session, _ = text(member([]byte(user), "session_id"))
	} else if strings.HasPrefix(user, "user_") {
		_, session, _ = strings.Cut(user, "_session_")
	}
	return session
}
