package openai

import "strings"

// SaltAsSent is the request's cache_salt, or its JSON if that is not a string. SGLang takes a list.
func (r *Request) SaltAsSent() string {
	if salt, ok := text(r.fields[fieldSalt]); ok {
		return salt
	}
	return view(r.fields[fieldSalt])
}

// HasSaltPrefix reports whether the request's cache_salt begins with prefix, or is a list of which one does.
func (r *Request) HasSaltPrefix(prefix string) bool {
	c := cursor{data: r.fields[fieldSalt]}
	if !c.open('[') {
		return strings.HasPrefix(r.CacheSalt, prefix)
	}
	for c.more(']') {
		if salt, _ := text(c.value()); strings.HasPrefix(salt, prefix) {
			return true
		}
	}
	return false
}

// ResponseID is the id that a request of the Responses API asks vLLM or SGLang to store its response under.
func (r *Request) ResponseID() string {
	id, _ := text(r.fields[fieldRequestID])
	return id
}
