package openai

import (
	"bytes"
	"net/http"
	"regexp"
)

// maxRefusalBytes is how much of an error is searched for its cause.
const maxRefusalBytes = 4 << 10

// lengthWords are in the engines' refusals of a request that their context can't hold. None has a
// code for that on every route.
var lengthWords = regexp.MustCompile(`(?i)context[ _](length|size|window)|model[ _]len|maximum (allowed |input |sequence )?length|` +
	`max_(num|total|input)_tokens|max_(seq|input)_len|(prompt|input|tokens)( is)? too (long|large)`)

// RefusesLength reports whether an error says that the prompt or the output limit is too long for
// the engine. The body may be an event stream, and may have its chunk lines.
func RefusesLength(status int, body []byte) bool {
	switch status {
	case http.StatusBadRequest, http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity, http.StatusInternalServerError:
		// Events of the Responses API quote the request's instructions, both before and after their error.
		named := body[max(0, bytes.LastIndex(body, []byte(`"error"`))):]
		return lengthWords.Match(named[:min(len(named), maxRefusalBytes)]) || lengthWords.Match(body[max(0, len(body)-maxRefusalBytes):])
	}
	return false
}
