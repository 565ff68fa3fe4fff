package load

import (
	"encoding/json"
	"math/rand/v2"
	"strings"
)

var words = strings.Fields(`the a of to and in that it for with as on is are was not from by this which when each
	engine request cache token prompt answer model block queue stream route load turn system user first next last
	long short warm cold fast slow busy idle holds sends reads writes keeps finds counts waits returns chooses`)

// Prose returns exactly size bytes of words in sentences and lines.
func Prose(random *rand.Rand, size int) string {
	var text strings.Builder
	for text.Len() < size {
		text.WriteString(words[random.IntN(len(words))])
		switch roll := random.IntN(60); {
		case roll == 0:
			text.WriteString(".\n")
		case roll < 5:
			text.WriteString(". ")
		default:
			text.WriteByte(' ')
		}
	}
	return text.String()[:size]
}

// Message is one message of a chat.
type Message struct {
	Role    string `json:"role"`
	Content string `json:"content"`
}

// Chat is a conversation, and the request for its next answer.
type Chat struct {
	Model     string    `json:"model"`
	Messages  []Message `json:"messages"`
	MaxTokens int       `json:"max_tokens"`
	Stream    bool      `json:"stream"`
}

// Say adds a message.
func (c *Chat) Say(role, text string) { c.Messages = append(c.Messages, Message{role, text}) }

// Body returns the request, asking for usage if it is streamed.
func (c *Chat) Body() []byte {
	request := struct {
		*Chat
		StreamOptions map[string]bool `json:"stream_options,omitempty"`
	}{Chat: c}
	if c.Stream {
		request.StreamOptions = map[string]bool{"include_usage": true}
	}
	body, _ := json.Marshal(request) // strings and numbers can't fail
	return body
}
