package probe

import (
	"context"
	"encoding/json"
	"net/http"
	"strconv"
)

// EventAddress asks vLLM where one of its ranks publishes KV events. It is empty if the engine doesn't say.
func (c *Client) EventAddress(ctx context.Context, rank int) string {
	var sources map[string]struct {
		Endpoint string `json:"endpoint"`
	}
	answer, err := c.do(ctx, http.MethodGet, "/kv_event_sources", nil)
	if err != nil || json.Unmarshal(answer, &sources) != nil {
		return ""
	}
	return sources[strconv.Itoa(rank)].Endpoint
}
