package openai

import (
	"bytes"
	"errors"
	"strings"

	"github.com/zeebo/xxh3"
)

type field uint8

// The fields before fieldModel make up the prompt, in the order in which engines lay it out.
const (
	fieldTools field = iota
	fieldFunctions
	fieldSystem
	fieldInstructions
	fieldMessages
	fieldInput
	fieldInputExtra
	fieldInputPrefix
	fieldInputSuffix
	fieldPrompt
	fieldText
	fieldContent
	fieldInputIDs
	fieldTokenIDs
	fieldTokens
	fieldQuery
	fieldQueries
	fieldText1
	fieldDocuments
	fieldItems
	fieldTexts
	fieldText2

	fieldModel
	fieldStream
	fieldSalt
	fieldAdapterPath
	fieldPrevious
	fieldMaxCompletionTokens
	fieldMaxTokens
	fieldMaxOutputTokens
	fieldPredict
	fieldSampling
	fieldEngineArgs
	fieldCustomParams
	fieldTruncate
	fieldTruncation
	fieldMediaData
	fieldSamples
	fieldBeamSearch
	fieldPromptEmbeds
	fieldPromptLogprobs
	fieldEcho
	fieldPriority
	fieldAdapterScales
	fieldMetadata
	fieldCacheKey
	fieldRequestID
	fieldCount
)

var fieldsByName = map[string]field{
	"tools": fieldTools, "functions": fieldFunctions, "system": fieldSystem, "instructions": fieldInstructions,
	"messages": fieldMessages, "input": fieldInput, "input_extra": fieldInputExtra, "input_prefix": fieldInputPrefix,
	"input_suffix": fieldInputSuffix, "prompt": fieldPrompt, "text": fieldText, "content": fieldContent,
	"input_ids": fieldInputIDs, "token_ids": fieldTokenIDs, "tokens": fieldTokens, "query": fieldQuery,
	"queries": fieldQueries, "text_1": fieldText1, "documents": fieldDocuments, "items": fieldItems,
	"texts": fieldTexts, "text_2": fieldText2,

	"model": fieldModel, "stream": fieldStream, "cache_salt": fieldSalt, "lora_path": fieldAdapterPath,
	"previous_response_id": fieldPrevious, "max_completion_tokens": fieldMaxCompletionTokens,
	"max_tokens": fieldMaxTokens, "max_output_tokens": fieldMaxOutputTokens, "n_predict": fieldPredict,
	"sampling_params": fieldSampling, "vllm_xargs": fieldEngineArgs, "truncate_prompt_tokens": fieldTruncate,
	"n": fieldSamples, "use_beam_search": fieldBeamSearch, "prompt_embeds": fieldPromptEmbeds, "prompt_logprobs": fieldPromptLogprobs,
	"custom_params": fieldCustomParams, "truncation": fieldTruncation, "echo": fieldEcho, "priority": fieldPriority, "lora": fieldAdapterScales,
	"image_data": fieldMediaData,
	"metadata":   fieldMetadata, "prompt_cache_key": fieldCacheKey, "request_id": fieldRequestID,
}

var byteOrderMark = []byte("\xef\xbb\xbf")

// Request is what routing needs to know of a body. Its strings may alias the body, so Reset must
// come before the body's memory is reused.
type Request struct {
	Model              string
	CacheSalt          string
	PreviousResponseID string
	// Adapter is the one that SGLang's lora_path names. MixesAdapters is set instead if that lists several.
	Adapter       string
	MixesAdapters bool
	// ModelInOtherCase is the value of a key such as "Model", which some engines take for "model".
	ModelInOtherCase string
	// IsJSON is set once Decode has accepted the body.
	IsJSON bool
	// MaxOutputTokens is 0 if the request leaves it to the engine.
	MaxOutputTokens         int
	Stream, Tools, Thinking bool
	// ShapesPrompt is set by a field that some engines let change the prompt, and vLLM does not or does
	// otherwise: a tool_choice of none or of one tool, a switch for thinking, a task, or ids beside messages.
	ShapesPrompt bool
	// Truncates is set when the engine is asked to cut a prompt that doesn't fit.
	Truncates bool
	// Batch is the number of prompts, if the body gives a list of them.
	Batch int
	// Transfers is set when the body has parameters that only the balancer may set.
	Transfers bool
	// Form is set if the body is a form and not JSON.
	Form bool
	// InputIsMessage is set by the caller if a string under "input" is a user's message, as in the
	// Responses API, and not text to embed.
	InputIsMessage bool

	// fields holds the last value under each key, with null as nil.
	fields          [fieldCount][]byte
	optionalEscapes bool
	// upload is a digest of a multipart body's files, and uploadPrompt its prompt.
	upload       uint64
	uploadPrompt []byte
	digest       *xxh3.Hasher
	scratch      [16]byte
}

// Reset drops every reference to the body.
func (r *Request) Reset() { *r = Request{digest: r.digest} }

// Decode reads a JSON body as the Python engines do: a byte order mark and NaN are accepted,
// keys are case-sensitive, and the last of a repeated key wins. It judges nothing but syntax,
// so that fields and values it has never heard of reach the engine.
func (r *Request) Decode(body []byte) error {
	r.Reset()
	c := cursor{data: body}
	if bytes.HasPrefix(body, byteOrderMark) {
		c.pos = len(byteOrderMark)
	}
	if !c.open('{') {
		if c.pos == len(body) {
			return errors.New("the body is empty: send a JSON object")
		}
		return errors.New("the body is not a JSON object")
	}
	var asked switches
	for c.more('}') {
		key, value := c.key(), c.value()
		if f, ok := fieldsByName[key]; ok {
			r.fields[f] = unlessNull(value)
		} else if isTransferKey(key) {
			r.Transfers = true
		} else if strings.EqualFold(key, "model") {
			r.ModelInOtherCase, _ = text(value)
		} else {
			asked.note(key, value)
		}
	}
	if c.peek(); c.pos < len(body) {
		c.fail("something follows the object")
	}
	if c.cause == "" {
		r.optionalEscapes = c.checkStrings()
	}
	if c.cause != "" {
		return errors.New("the body is not valid JSON: " + c.cause)
	}
	asked.tools, asked.functions = r.fields[fieldTools], r.fields[fieldFunctions]
	r.Tools, r.Thinking = asked.judge(0)
	r.ShapesPrompt = asked.shapePrompt() || r.fields[fieldInputIDs] != nil
	return r.interpret()
}

func (r *Request) interpret() error {
	f := &r.fields
	var ok bool
	if r.Model, ok = text(f[fieldModel]); !ok && f[fieldModel] != nil {
		return errors.New(`"model" must be a string`)
	}
	r.IsJSON = true
	r.readAdapterPath()
	r.CacheSalt, _ = text(f[fieldSalt])
	r.PreviousResponseID, _ = text(f[fieldPrevious])
	r.Stream = truth(f[fieldStream])
	r.Truncates = f[fieldTruncate] != nil || string(f[fieldTruncation]) == `"auto"`
	for _, limit := range f[fieldMaxCompletionTokens : fieldPredict+1] {
		if r.MaxOutputTokens, ok = count(limit); ok {
			break
		}
	}
	if sampling := f[fieldSampling]; sampling != nil {
		if r.MaxOutputTokens, ok = count(member(sampling, "max_tokens")); !ok {
			r.MaxOutputTokens, _ = count(member(sampling, "max_new_tokens"))
		}
	}
	r.Transfers = r.Transfers || hidesTransfer(f[fieldSampling], 1) || hidesTransfer(f[fieldEngineArgs], 1) ||
		hidesTransfer(f[fieldCustomParams], 1)
	for _, prompt := range [...][]byte{f[fieldPrompt], f[fieldText], f[fieldInputIDs]} {
		if first := firstItem(prompt); first == '"' || first == '[' {
			c := cursor{data: prompt}
			for c.open('['); c.more(']'); c.value() {
				r.Batch++
			}
		}
	}
	return nil
}

// switches are the fields of one object that can ask for tools or thinking.
type switches struct {
	tools, functions                     []byte
	effort, reasoning, thinking, enabled []byte
	extraBody, templateArgs              []byte
	toolChoice, task                     []byte
}

func (s *switches) note(key string, value []byte) {
	switch key {
	case "tools":
		s.tools = value
	case "functions":
		s.functions = value
	case "reasoning_effort":
		s.effort = value
	case "reasoning":
		s.reasoning = value
	case "thinking":
		s.thinking = value
	case "enable_thinking":
		s.enabled = value
	case "tool_choice":
		s.toolChoice = value
	case "task":
		s.task = value
	case "extra_body":
		s.extraBody = value
	case "chat_template_kwargs":
		s.templateArgs = value
	}
}

func (s *switches) shapePrompt() bool {
	narrows := string(s.toolChoice) == `"none"` || bytes.HasPrefix(s.toolChoice, []byte("{"))
	return narrows && s.tools != nil ||
		unlessNull(s.effort) != nil || unlessNull(s.reasoning) != nil || unlessNull(s.thinking) != nil || unlessNull(s.task) != nil
}

func (s *switches) judge(depth int) (tools, thinking bool) {
	tools = firstItem(s.tools) != 0 || firstItem(s.functions) != 0
	thinking = switchedOn(s.effort) || switchedOn(s.enabled) || switchedOn(s.thinking) ||
		switchedOn(member(s.thinking, "type")) || switchedOn(s.reasoning) ||
		switchedOn(member(s.reasoning, "effort")) || switchedOn(member(s.reasoning, "enabled"))
	for _, object := range [...][]byte{s.extraBody, s.templateArgs} {
		// Some clients send these objects as JSON inside a string.
		if inner, ok := text(object); ok {
			object = []byte(inner)
		}
		c := cursor{data: object}
		if depth == 2 || !c.open('{') {
			continue
		}
		var nested switches
		for c.more('}') {
			nested.note(c.key(), c.value())
		}
		nestedTools, nestedThinking := nested.judge(depth + 1)
		tools, thinking = tools || nestedTools, thinking || nestedThinking
	}
	return tools, thinking
}

// switchedOn reads a boolean, a number or a level. Levels that we don't know count as on.
func switchedOn(raw []byte) bool {
	if raw == nil {
		return false
	}
	level, ok := text(raw)
	if !ok {
		n, _ := count(raw)
		return n > 0 || truth(raw)
	}
	for _, off := range [...]string{"", "none", "disabled", "false", "off", "no", "0"} {
		if strings.EqualFold(level, off) {
			return false
		}
	}
	return true
}
