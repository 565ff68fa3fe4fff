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
}

// Catalogue is what an engine serves.
type Catalogue struct {
	Kind Kind
	// Models is in the engine's order.
	Models []Model
	// Slots is how many requests llama.cpp runs at once.
	Slots int
	// CacheTokens is what llama.cpp's slots hold together. Other engines tell theirs in metrics.
	CacheTokens int
}

// Models lists the engine's models and adapters.
func (c *Client) Models(ctx context.Context) (Catalogue, error) {
	var catalogue Catalogue
	var unusable error
	err := c.call(ctx, http.MethodGet, "/v1/models", nil, func(list []byte, _ http.Header) { catalogue, unusable = parseModels(list) })
	if err != nil {
		return Catalogue{}, err
	}
	if unusable != nil {
		return Catalogue{}, fmt.Errorf("/v1/models: %w: %w", errUnusable, unusable)
	}
	if catalogue.Kind != LlamaCpp {
		return catalogue, nil
	}
	// Its model card gives the context that the model was trained with, not the one being served.
	answer, err := c.do(ctx, http.MethodGet, "/props", nil)
	if err != nil {
		if Answered(err) {
			return catalogue, nil
		}
		return Catalogue{}, err
	}
	catalogue.addProps(answer)
	return catalogue, nil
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

func parseModels(answer []byte) (Catalogue, error) {
	var list struct {
		Data []struct {
			ID          string `json:"id"`
			OwnedBy     any    `json:"owned_by"`
			Parent      any    `json:"parent"`
			MaxModelLen count  `json:"max_model_len"`
		} `json:"data"`
	}
	// A list of 2,000 adapters is a megabyte. Engines put the time in it, so it is never the same bytes twice.
	if sonic.ConfigStd.Unmarshal(answer, &list) != nil {
		// sonic's errors quote the text over several lines.
		return Catalogue{}, errors.New("not a model list in JSON")
	}
	if len(list.Data) > maxModels {
		return Catalogue{}, fmt.Errorf("lists %d models, over the limit of %d", len(list.Data), maxModels)
	}
	var catalogue Catalogue
	contexts := make(map[string]int, len(list.Data))
	for _, card := range list.Data {
		if _, seen := contexts[card.ID]; seen || card.ID == "" || len(card.ID) > maxNameBytes {
			continue
		}
		parent, _ := card.Parent.(string)
		if parent == card.ID || len(parent) > maxNameBytes {
			parent = ""
		}
		contexts[card.ID] = int(card.MaxModelLen)
		catalogue.Models = append(catalogue.Models, Model{card.ID, parent, int(card.MaxModelLen)})
		if owner, _ := card.OwnedBy.(string); slices.Contains([]Kind{VLLM, SGLang, LlamaCpp}, Kind(owner)) {
			catalogue.Kind = Kind(owner)
		}
	}
	if len(catalogue.Models) == 0 {
		return Catalogue{}, errors.New("lists no model")
	}
	for i, model := range catalogue.Models {
		catalogue.Models[i].ContextTokens = cmp.Or(model.ContextTokens, contexts[model.Parent])
	}
	return catalogue, nil
}

func (c *Catalogue) addProps(answer []byte) {
	var props struct {
		TotalSlots count `json:"total_slots"`
		Settings   struct {
			ContextTokens count `json:"n_ctx"`
		} `json:"default_generation_settings"`
	}
	if json.Unmarshal(answer, &props) != nil {
		return
	}
	c.Slots = int(props.TotalSlots)
	c.CacheTokens = toCount(float64(props.TotalSlots) * float64(props.Settings.ContextTokens))
	for i, model := range c.Models {
		c.Models[i].ContextTokens = cmp.Or(model.ContextTokens, int(props.Settings.ContextTokens))
	}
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
