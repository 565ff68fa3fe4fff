package probe

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"

	"github.com/bytedance/sonic"

	"warmpath/l7/dialect"
)

// Model names become metric labels and keys, so their number and size are bounded.
const (
	maxModels    = 4096
	maxNameBytes = 1024
)

// Model is a base model or a LoRA adapter.
type Model struct {
	ID string
	// Parent names an adapter's base model.
	Parent string
	// ContextTokens is 0 when unknown. An adapter has its parent's.
	ContextTokens int
	// Root is where the engine says that it loaded a base model from: a folder or a repository's name.
	Root string
	// Alias marks a further name of the model listed before it.
	Alias bool
	// Unloaded is set if a question about the model would make the engine load it.
	Unloaded bool

	// shown is set once Ollama has been asked about the model, which it last changed at modified.
	shown    bool
	modified int
}

// Catalogue is what an engine serves.
type Catalogue struct {
	Kind dialect.Make
	// Models is in the engine's order.
	Models []Model
	// Slots is how many requests llama.cpp runs at once.
	Slots int
	// CacheTokens is what llama.cpp's slots hold together. Other engines tell theirs in metrics.
	CacheTokens int
	// Router is set for llama.cpp's router mode, and Sleeping while it has unloaded its one model.
	Router, Sleeping bool
}

// Models lists the engine's models and adapters. last is the previous answer of the same process, or nil.
// The Kind may be known even after an error.
func (c *Client) Models(ctx context.Context, last *Catalogue) (Catalogue, error) {
	var list cardList
	var unusable error
	err := c.call(ctx, http.MethodGet, "/v1/models", nil, func(answer []byte, _ http.Header) { list, unusable = parseCards(answer) })
	if err != nil {
		return Catalogue{}, err
	}
	if unusable != nil {
		return Catalogue{}, fmt.Errorf("/v1/models: %w: %w", errUnusable, unusable)
	}
	kind := c.identify(ctx, list, last)
	catalogue := list.catalogue(kind)
	switch {
	case len(catalogue.Models) == 0:
		return catalogue, fmt.Errorf("/v1/models: %w: lists no model", errUnusable)
	case kind == dialect.LlamaCpp:
		p, err := c.props(ctx, "")
		if err != nil {
			return Catalogue{}, err
		}
		catalogue.addProps(p)
	case kind == dialect.Ollama:
		c.addOllamaContexts(ctx, &catalogue, *cmp.Or(last, &Catalogue{}))
	}
	return catalogue, nil
}

// identify finds the engine's make.
func (c *Client) identify(ctx context.Context, list cardList, last *Catalogue) dialect.Make {
	if last != nil && last.Kind == dialect.Ollama {
		return last.Kind
	}
	for _, card := range list.Data {
		owner, _ := card.OwnedBy.(string)
		if slices.Contains([]dialect.Make{dialect.VLLM, dialect.SGLang, dialect.LlamaCpp, dialect.TensorRTLLM}, dialect.Make(owner)) {
			return dialect.Make(owner)
		}
	}
	if last == nil && c.isOllama(ctx) {
		return dialect.Ollama
	}
	return dialect.Other
}

// count is a JSON number of things. Anything else in its place reads as 0, for unknown.
type count int

func (n *count) UnmarshalJSON(text []byte) error {
	value, _ := strconv.ParseFloat(string(text), 64)
	*n = count(toCount(value))
	return nil
}

// toCount turns an engine's figure into a count that is safe to multiply by another.
func toCount(value float64) int {
	if value > 0 && value < 1<<31 {
		return int(value)
	}
	return 0
}

// cardList is the answer to /v1/models. What engines spell in different types is left untyped.
type cardList struct {
	Data []struct {
		ID          string `json:"id"`
		OwnedBy     any    `json:"owned_by"`
		Parent      any    `json:"parent"`
		Root        any    `json:"root"`
		Created     count  `json:"created"`
		MaxModelLen count  `json:"max_model_len"`
		// The rest are llama.cpp's. Only its router mode gives a status.
		Aliases any `json:"aliases"`
		Status  any `json:"status"`
		Meta    any `json:"meta"`
	} `json:"data"`
}

func parseCards(answer []byte) (list cardList, err error) {
	// A list of 2,000 adapters is a megabyte. Engines put the time in it, so it is never the same bytes twice.
	if sonic.ConfigStd.Unmarshal(answer, &list) != nil {
		// sonic's errors quote the text over several lines.
		return cardList{}, errors.New("not a model list in JSON")
	}
	if len(list.Data) > maxModels {
		return cardList{}, fmt.Errorf("lists %d models, over the limit of %d", len(list.Data), maxModels)
	}
	return list, nil
}

// name gives a JSON value that is text of a name's size, and otherwise "".
func name(value any) string {
	if text, _ := value.(string); len(text) <= maxNameBytes {
		return text
	}
	return ""
}

func member(value any, key string) any {
	object, _ := value.(map[string]any)
	return object[key]
}

func (l cardList) catalogue(kind dialect.Make) Catalogue {
	catalogue := Catalogue{Kind: kind}
	contexts := make(map[string]int, len(l.Data))
	add := func(model Model) {
		if _, seen := contexts[model.ID]; !seen && model.ID != "" && len(contexts) < maxModels {
			contexts[model.ID] = model.ContextTokens
			catalogue.Models = append(catalogue.Models, model)
		}
	}
	for _, card := range l.Data {
		model := Model{ID: name(card.ID), Parent: name(card.Parent), ContextTokens: int(card.MaxModelLen)}
		if model.Parent == "" || model.Parent == model.ID {
			model.Parent, model.Root = "", name(card.Root)
		}
		var aliases []any
		switch kind {
		case dialect.Ollama:
			model.modified = int(card.Created)
		case dialect.LlamaCpp:
			tokens, _ := member(card.Meta, "n_ctx").(float64)
			status := name(member(card.Status, "value"))
			model.ContextTokens, model.Unloaded = cmp.Or(model.ContextTokens, toCount(tokens)), status != "" && status != "loaded"
			catalogue.Router = catalogue.Router || status != ""
			aliases, _ = card.Aliases.([]any)
		}
		add(model)
		for _, alias := range aliases {
			model.ID, model.Alias = name(alias), true
			add(model)
		}
	}
	for i, model := range catalogue.Models {
		catalogue.Models[i].ContextTokens = cmp.Or(model.ContextTokens, contexts[model.Parent])
	}
	return catalogue
}

// Routes returns the sorted paths of the engine's OpenAPI document, or nil if it has none.
func (c *Client) Routes(ctx context.Context) ([]string, error) {
	answer, err := c.do(ctx, http.MethodGet, "/openapi.json", nil)
	if Answered(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return parseRoutes(answer), nil
}

func parseRoutes(answer []byte) []string {
	var document struct {
		Paths map[string]json.RawMessage `json:"paths"`
	}
	if json.Unmarshal(answer, &document) != nil || len(document.Paths) > maxModels {
		return nil
	}
	var paths []string
	for path := range document.Paths {
		if len(path) <= maxNameBytes {
			paths = append(paths, path)
		}
	}
	slices.Sort(paths)
	return paths
}
