package native

// #include "native.h"
import "C"

import (
	"encoding/json"
	"fmt"
	"unsafe"
)

// RendererOptions holds a model's chat templates and the engine settings that bear on them.
type RendererOptions struct {
	// Format, if set, is an assets.Format, which is used instead of the templates.
	Format   string `json:"format,omitempty"`
	Template string `json:"template,omitempty"`
	// ToolTemplate, if set, is used for requests with tools.
	ToolTemplate string `json:"tool_template,omitempty"`
	// KimiTools has tools prepared for the template as Kimi's tokenizer class does.
	KimiTools bool `json:"kimi_tools,omitempty"`
	// Variables are special tokens and default template arguments. A request overrides them.
	Variables map[string]any `json:"variables,omitempty"`
	// ContentFormat is "string", "openai" (a list of parts), or empty to go by the template.
	ContentFormat string `json:"content_format,omitempty"`
}

// Renderer turns chat requests into prompts as vLLM does.
type Renderer struct{ reply C.warmpath_reply }

// NewRenderer compiles the templates.
func NewRenderer(options RendererOptions) (*Renderer, error) {
	settings, err := json.Marshal(options)
	if err != nil {
		return nil, fmt.Errorf("template arguments: %w", err)
	}
	r := &Renderer{C.warmpath_new_renderer(data(settings), size(settings))}
	if err := check(&r.reply); err != nil {
		return nil, err
	}
	handles.Add(1)
	return r, nil
}

// API is the one that a conversation is written in.
type API uint8

// The APIs, numbered as in src/request.rs.
const (
	Chat API = iota
	Messages
	Responses
)

// Render reads the body of a chat request. The caller closes the prompt.
func (r *Renderer) Render(on *Thread, body []byte) (*Prompt, error) {
	return r.RenderAs(on, Chat, body)
}

// RenderAs is Render for a body in any of the APIs.
func (r *Renderer) RenderAs(on *Thread, api API, body []byte) (*Prompt, error) {
	return newPrompt(on.wait(C.warmpath_render_chat(on.handle(), r.reply.renderer, C.uint8_t(api), lend(on, body), size(body))))
}

// Close frees the renderer. Call it once.
func (r *Renderer) Close() {
	C.warmpath_free(r.reply)
	handles.Add(-1)
}

// ReadCompletion reads the body of a completion request. The caller closes the prompt.
func (r *Renderer) ReadCompletion(on *Thread, body []byte) (*Prompt, error) {
	return newPrompt(on.wait(C.warmpath_read_completion(on.handle(), r.reply.renderer, lend(on, body), size(body))))
}

// Side is the part of a prompt that truncation keeps.
type Side uint8

// The sides, numbered as in src/request.rs.
const (
	KeepDefault Side = iota
	KeepStart
	KeepEnd
)

// Prompt is what a request asks to have encoded: one prompt or a batch, as Text or else as IDs.
// Its slices are native memory, valid until Close.
type Prompt struct {
	Text []byte
	IDs  []uint32
	// Ends holds where each prompt of the batch ends, in Text or in IDs.
	Ends []int
	// Breaks are places in Text, in rising order, that no token may span.
	Breaks []int
	// Media counts the images and the like that were left out. Only the engine knows their
	// tokens, so Text is then the engine's prompt only up to ExactBytes.
	Media      int
	ExactBytes int
	// KeepTokens, unless negative, is the length that each prompt is cut to.
	KeepTokens       int
	KeepSide         Side
	AddSpecialTokens bool

	reply C.warmpath_reply
}

func newPrompt(reply C.warmpath_reply) (*Prompt, error) {
	if err := check(&reply); err != nil {
		return nil, err
	}
	handles.Add(1)
	return &Prompt{
		Text:             replyText(&reply),
		IDs:              replyIDs(&reply),
		Ends:             unsafe.Slice((*int)(unsafe.Pointer(reply.ends.data)), reply.ends.len),
		Breaks:           unsafe.Slice((*int)(unsafe.Pointer(reply.breaks.data)), reply.breaks.len),
		Media:            int(reply.media),
		ExactBytes:       int(reply.exact_bytes),
		KeepTokens:       int(reply.keep_tokens),
		KeepSide:         Side(reply.keep_side),
		AddSpecialTokens: bool(reply.add_special_tokens),
		reply:            reply,
	}, nil
}

// Close frees the prompt. Call it once.
func (p *Prompt) Close() {
	C.warmpath_free(p.reply)
	*p = Prompt{}
	handles.Add(-1)
}
