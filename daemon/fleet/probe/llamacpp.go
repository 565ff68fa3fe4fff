package probe

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"warmpath/l7/dialect"
)

const (
	// autoSlots is how many slots llama.cpp has without --parallel. They then share one context, and
	// nothing that it tells sets them apart from as many slots with a context each.
	autoSlots = 4
	// maxScrapedModels bounds the calls of one scrape in router mode.
	maxScrapedModels = 16
)

// ErrSleeping is the outcome of a scrape that was left out because it would have woken llama.cpp.
var ErrSleeping = errors.New("sleeping until its next request")

// props is llama.cpp's /props, which never wakes it.
type props struct {
	Role       string `json:"role"`
	TotalSlots count  `json:"total_slots"`
	IsSleeping bool   `json:"is_sleeping"`
	Settings   struct {
		ContextTokens count `json:"n_ctx"`
	} `json:"default_generation_settings"`
}

// props gives the zero value if the engine refuses to tell.
func (c *Client) props(ctx context.Context, query string) (p props, err error) {
	answer, err := c.do(ctx, http.MethodGet, "/props"+query, nil)
	if err != nil && !Answered(err) {
		return props{}, err
	}
	return parseProps(answer), nil
}

func parseProps(answer []byte) (p props) {
	if json.Unmarshal(answer, &p) != nil {
		return props{}
	}
	return p
}

func (c *Catalogue) addProps(p props) {
	c.Router, c.Sleeping = c.Router || p.Role == "router", p.IsSleeping
	if c.Router {
		// Each model is a server of its own, which comes and goes.
		return
	}
	c.Slots, c.CacheTokens = int(p.TotalSlots), toCount(float64(p.TotalSlots)*float64(p.Settings.ContextTokens))
	if c.Slots == autoSlots {
		c.CacheTokens = int(p.Settings.ContextTokens)
	}
	for i, model := range c.Models {
		c.Models[i].ContextTokens = cmp.Or(int(p.Settings.ContextTokens), model.ContextTokens)
		c.Models[i].Unloaded = p.IsSleeping
	}
}

// llamaCppMetrics scrapes the one model or, in router mode, adds up those that are loaded.
func (c *Client) llamaCppMetrics(ctx context.Context, catalogue Catalogue) (*Scrape, error) {
	if !catalogue.Router {
		return c.modelMetrics(ctx, "")
	}
	var sum Rank
	asked := 0
	for _, model := range catalogue.Models {
		if model.Unloaded || model.Alias || asked == maxScrapedModels {
			continue
		}
		asked++
		scrape, err := c.modelMetrics(ctx, "?autoload=false&model="+url.QueryEscape(model.ID))
		if errors.Is(err, ErrSleeping) || hasStatus(err, http.StatusBadRequest) {
			// It has been unloaded since it was listed.
			continue
		}
		if err != nil {
			return nil, err
		}
		for _, rank := range scrape.Ranks {
			sum.Running += rank.Running
			sum.Waiting += rank.Waiting
		}
	}
	return &Scrape{Kind: dialect.LlamaCpp, Ranks: []Rank{sum}, Tokens: -1}, nil
}

func (c *Client) modelMetrics(ctx context.Context, query string) (*Scrape, error) {
	p, err := c.props(ctx, query)
	if err != nil {
		return nil, err
	}
	if p.IsSleeping {
		return nil, ErrSleeping
	}
	scrape, err := c.scrape(ctx, query)
	if !Absent(err) {
		return scrape, err
	}
	scrape, slotsErr := c.slots(ctx, query)
	if Answered(slotsErr) {
		return nil, err
	}
	return scrape, slotsErr
}

// slots counts the busy slots, which llama.cpp shows even without --metrics.
func (c *Client) slots(ctx context.Context, query string) (*Scrape, error) {
	answer, err := c.do(ctx, http.MethodGet, "/slots"+query, nil)
	if err != nil {
		return nil, err
	}
	var slots []struct {
		IsProcessing bool `json:"is_processing"`
	}
	if json.Unmarshal(answer, &slots) != nil {
		return nil, fmt.Errorf("/slots: %w: not a list of slots", errUnusable)
	}
	var load Rank
	for _, slot := range slots {
		if slot.IsProcessing {
			load.Running++
		}
	}
	return &Scrape{Kind: dialect.LlamaCpp, Ranks: []Rank{load}, Tokens: -1}, nil
}
