package probe

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"strconv"
	"strings"
	"time"
)

const (
	// maxShownModels bounds how many new models are looked up in one reading of Ollama's list.
	maxShownModels = 16
	// frontPageTimeout bounds how long an engine of unknown make can delay its first request.
	frontPageTimeout = 2 * time.Second
)

// isOllama asks the front page, since the owner on Ollama's cards is the model's namespace.
func (c *Client) isOllama(ctx context.Context) (is bool) {
	ctx, cancel := context.WithTimeout(ctx, frontPageTimeout)
	defer cancel()
	// Another engine need not answer at all.
	_ = c.call(ctx, http.MethodGet, "/", nil, func(page []byte, _ http.Header) { is = string(page) == "Ollama is running" })
	return is
}

// addOllamaContexts gives each model the context that it runs with or last ran with, or else the one that
// its Modelfile sets. Ollama chooses any other only as it loads the model, which nothing here makes it do.
func (c *Client) addOllamaContexts(ctx context.Context, catalogue *Catalogue, last Catalogue) {
	var running struct {
		Models []struct {
			Name          string `json:"name"`
			ContextTokens count  `json:"context_length"`
		} `json:"models"`
	}
	// What can't be read leaves a context unknown, which keeps no request away.
	answer, _ := c.do(ctx, http.MethodGet, "/api/ps", nil)
	_ = json.Unmarshal(answer, &running)
	loaded, known := map[string]int{}, map[string]Model{}
	for _, model := range running.Models {
		loaded[model.Name] = int(model.ContextTokens)
	}
	for _, model := range last.Models {
		known[model.ID] = model
	}
	shown := 0
	for i := range catalogue.Models {
		model := &catalogue.Models[i]
		switch before := known[model.ID]; {
		case before.shown && before.modified == model.modified:
			model.ContextTokens, model.shown = before.ContextTokens, true
		// Asking about a cloud model would send Ollama to the network.
		case shown < maxShownModels && !strings.HasSuffix(model.ID, "cloud"):
			shown++
			tokens, err := c.declaredContext(ctx, model.ID)
			model.ContextTokens, model.shown = tokens, err == nil || Answered(err)
		}
		model.ContextTokens = cmp.Or(loaded[model.ID], model.ContextTokens)
	}
}

func (c *Client) declaredContext(ctx context.Context, model string) (int, error) {
	question, _ := json.Marshal(map[string]string{"model": model}) // Strings always encode.
	answer, err := c.do(ctx, http.MethodPost, "/api/show", question)
	return parseShow(answer), err
}

// parseShow gives the Modelfile's num_ctx, which Ollama caps at the context that the model was trained with, or 0.
func parseShow(answer []byte) (tokens int) {
	var show struct {
		Parameters string         `json:"parameters"`
		Info       map[string]any `json:"model_info"`
	}
	if json.Unmarshal(answer, &show) != nil {
		return 0
	}
	for line := range strings.Lines(show.Parameters) {
		if words := strings.Fields(line); len(words) == 2 && words[0] == "num_ctx" {
			value, _ := strconv.ParseFloat(words[1], 64)
			tokens = toCount(value)
		}
	}
	architecture, _ := show.Info["general.architecture"].(string)
	trained, _ := show.Info[architecture+".context_length"].(float64)
	return min(tokens, cmp.Or(toCount(trained), tokens))
}
