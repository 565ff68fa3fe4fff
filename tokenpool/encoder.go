package tokenpool

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"warmpath/assets"
	"warmpath/tokenpool/native"
	"warmpath/tokenpool/slicer"
)

// Kind tells how a request's body is read.
type Kind uint8

// The kinds of request.
const (
	Chat Kind = iota
	Completion
	// Messages and Responses are read as the chat requests that vLLM makes of them.
	Messages
	Responses
)

// Encoder turns requests into token ids for one model, on the caller's goroutine, without a
// budget and with the library alone. It is safe for concurrent use. Traffic goes through a Pool instead.
type Encoder struct {
	tokenizer *native.Tokenizer
	renderer  *native.Renderer
	slicer    *slicer.Slicer
	// before and after are the special tokens that the tokenizer can put around a text.
	before, after []uint32
	hasTemplate   bool
	// pace and acceleration are a pool's.
	pace         pace
	acceleration acceleration

	// users counts the owner and each retain. Close frees the native memory when it reaches zero.
	users atomic.Int64
}

// OpenEncoder loads the folder at model.Path.
func OpenEncoder(model Model) (*Encoder, error) {
	asset, err := assets.At(model.Path).Load(model.pin())
	if err != nil {
		return nil, err
	}
	return NewEncoder(asset, model)
}

// NewEncoder loads an asset, with the template settings of model.
func NewEncoder(asset *assets.Asset, model Model) (*Encoder, error) {
	options, err := rendererOptions(asset, model)
	if err != nil {
		return nil, err
	}
	return newEncoder(asset, options, slicer.NewCache(defaultCacheBytes))
}

func rendererOptions(asset *assets.Asset, model Model) (native.RendererOptions, error) {
	options := native.RendererOptions{Template: asset.Template, ToolTemplate: asset.ToolTemplate, KimiTools: asset.IsKimi, Variables: map[string]any{}}
	if model.ContentFormat != "auto" {
		options.ContentFormat = model.ContentFormat
	}
	for name, token := range asset.SpecialTokens {
		options.Variables[name] = token
	}
	maps.Copy(options.Variables, model.TemplateKwargs)
	var err error
	if model.ChatTemplate != "" {
		options.ToolTemplate = ""
		options.Template, err = assets.ReadTemplate(model.ChatTemplate)
	} else if !declaresChat(asset.Manifest) {
		options.Template, options.ToolTemplate = "", ""
	} else if asset.Format != "" {
		options.Format = string(asset.Format)
		// vLLM still asks gpt-oss's template where the Messages route may put system messages.
		if asset.Format != assets.Harmony {
			options.Template, options.ToolTemplate = "", ""
		}
	}
	return options, err
}

func declaresChat(manifest *assets.Manifest) bool {
	return manifest == nil || manifest.Capabilities.Chat
}

func newEncoder(asset *assets.Asset, options native.RendererOptions, cache *slicer.Cache) (*Encoder, error) {
	renderer, err := native.NewRenderer(options)
	if err != nil {
		return nil, fmt.Errorf("chat template: %w", err)
	}
	var added []native.AddedToken
	for _, token := range asset.AddedTokens {
		added = append(added, native.AddedToken(token))
	}
	tokenizer, err := native.NewTokenizer(asset.TokenizerJSON, native.TokenizerOptions{AddedTokens: added, PreTokenizer: asset.PreTokenizer})
	if err != nil {
		renderer.Close()
		return nil, fmt.Errorf("tokenizer.json: %w", err)
	}
	e := &Encoder{tokenizer: tokenizer, renderer: renderer, hasTemplate: options.Template != "" || options.Format != ""}
	e.users.Store(1)
	e.acceleration.set(FastLoading, "")
	if e.slicer, err = slicer.New(tokenizer, cache); err == nil {
		err = e.findSpecialTokens()
	}
	if err != nil {
		e.Close()
		return nil, fmt.Errorf("tokenizer.json: trial encoding: %w", err)
	}
	return e, nil
}

func (e *Encoder) findSpecialTokens() error {
	sample := []byte("a sample")
	bare, err := e.tokenizer.Encode(nil, sample, false)
	if err != nil {
		return err
	}
	full, err := e.tokenizer.Encode(nil, sample, true)
	if err != nil {
		return err
	}
	for at := 0; at+len(bare) <= len(full); at++ {
		if slices.Equal(full[at:at+len(bare)], bare) {
			e.before, e.after = full[:at], full[at+len(bare):]
			return nil
		}
	}
	return fmt.Errorf("special tokens turn %v into %v", bare, full)
}

// retain adds a user, unless the last one has already gone.
func (e *Encoder) retain() bool {
	for {
		users := e.users.Load()
		if users == 0 {
			return false
		}
		if e.users.CompareAndSwap(users, users+1) {
			return true
		}
	}
}

var errClosed = errors.New("the encoder is closed")

// Close frees the encoder, once the calls in progress have returned. Later ones fail.
func (e *Encoder) Close() {
	if e.users.Add(-1) == 0 {
		if e.slicer != nil {
			e.slicer.Decelerate()
		}
		e.renderer.Close()
		e.tokenizer.Close()
	}
}

func (e *Encoder) read(on *native.Thread, kind Kind, body []byte) (*native.Prompt, error) {
	switch kind {
	case Completion:
		return e.renderer.ReadCompletion(on, body)
	case Messages:
		return e.renderer.RenderAs(on, native.Messages, body)
	case Responses:
		return e.renderer.RenderAs(on, native.Responses, body)
	}
	return e.renderer.Render(on, body)
}

// Render returns the text that a request is encoded from, one for each prompt of a batch.
// Prompts that come as ids are decoded. Media are left out.
func (e *Encoder) Render(kind Kind, body []byte) ([]string, error) {
	if !e.retain() {
		return nil, errClosed
	}
	defer e.Close()
	prompt, err := e.read(nil, kind, body)
	if err != nil {
		return nil, err
	}
	defer prompt.Close()
	var texts []string
	start := 0
	for _, end := range prompt.Ends {
		if len(prompt.IDs) > 0 {
			texts = append(texts, e.Decode(prompt.IDs[start:end]))
		} else {
			texts = append(texts, string(prompt.Text[start:end]))
		}
		start = end
	}
	return texts, nil
}

// Encode returns the ids of a request, or of the first prompt of a batch. Media are left out.
func (e *Encoder) Encode(kind Kind, body []byte) ([]uint32, error) {
	batch, _, err := e.EncodeBatch(kind, body)
	if err != nil {
		return nil, err
	}
	return batch[0], nil
}

// EncodeBatch returns the ids of each prompt in a request, and how many media it left out.
func (e *Encoder) EncodeBatch(kind Kind, body []byte) (batch [][]uint32, media int, err error) {
	if !e.retain() {
		return nil, 0, errClosed
	}
	defer e.Close()
	prompt, err := e.read(nil, kind, body)
	if err != nil {
		return nil, 0, err
	}
	defer prompt.Close()
	run := encoding{encoder: e, prompt: prompt}
	for {
		slice, ok := run.nextUncached()
		if !ok {
			break
		}
		if _, err := run.encode(nil, slice); err != nil {
			return nil, 0, err
		}
	}
	start := 0
	for _, end := range run.ends {
		batch, start = append(batch, run.ids[start:end:end]), end
	}
	return batch, prompt.Media, nil
}

// EncodeText returns the ids of plain text, with no special tokens added.
func (e *Encoder) EncodeText(text string) ([]uint32, error) {
	if !e.retain() {
		return nil, errClosed
	}
	defer e.Close()
	return e.tokenizer.Encode(nil, []byte(text), false)
}

// Decode returns the text of ids, special tokens included. It is empty once the encoder is closed.
func (e *Encoder) Decode(ids []uint32) string {
	if !e.retain() {
		return ""
	}
	defer e.Close()
	return e.tokenizer.Library().Decode(ids, false)
}
