package engine

import (
	"fmt"
	"io"
	"net/http"

	"github.com/coder/websocket"
	"github.com/zeebo/xxh3"
)

// pooledFormat spells the routes that prefill and generate nothing: one item for each input.
type pooledFormat struct {
	format
	key   string
	items []any
}

func (f pooledFormat) whole(g *generation) object {
	usage := object{"prompt_tokens": len(g.prompt.tokens), "total_tokens": len(g.prompt.tokens)}
	return object{"id": g.id, "object": "list", "created": g.created, "model": g.model, f.key: f.items, "usage": usage}
}

// pool prefills the query and the inputs as one prompt. Each input's score is a hash of it, in [0, 1).
func (c *call) pool(key string, query, inputs any, item func(score float64) object) error {
	if inputs == nil {
		return refuse(http.StatusBadRequest, "The input is required.")
	}
	p, err := c.textPrompt(flatten(query)+flatten(inputs), "")
	if err != nil {
		return err
	}
	g, err := c.newGeneration(c.id("pool-"), p, nil)
	if err != nil {
		return err
	}
	g.output = 1
	delete(c.fields, "stream")
	f := pooledFormat{key: key}
	for i, input := range batch(inputs) {
		o := item(float64(xxh3.HashString(flatten(input))%1000) / 1000)
		o["index"] = i
		f.items = append(f.items, o)
	}
	return c.generate(g, f)
}

func (c *call) first(keys ...string) any {
	for _, key := range keys {
		if value := c.fields[key]; value != nil {
			return value
		}
	}
	return nil
}

func (c *call) embeddings() error {
	return c.pool("data", nil, c.first("input", "messages", "texts"), func(score float64) object {
		return object{"object": "embedding", "embedding": []float64{score, 1 - score}}
	})
}

func (c *call) classify() error {
	return c.pool("data", nil, c.first("input", "messages"), func(score float64) object {
		return object{"label": "default", "probs": []float64{score, 1 - score}, "num_classes": 2}
	})
}

func (c *call) score() error {
	return c.pool("data", c.first("text_1", "queries"), c.first("text_2", "documents"), func(score float64) object {
		return object{"object": "score", "score": score}
	})
}

func (c *call) rerank() error {
	return c.pool("results", c.fields["query"], c.fields["documents"], func(score float64) object {
		return object{"relevance_score": score}
	})
}

// transcribe answers with the size and hash of the uploaded file.
func (c *call) transcribe() error {
	if err := c.r.ParseMultipartForm(maxBodyBytes); err != nil {
		return refuse(http.StatusBadRequest, "The body is not a multipart form.")
	}
	if err := c.selectModel(c.r.FormValue("model")); err != nil {
		return err
	}
	file, _, err := c.r.FormFile("file")
	if err != nil {
		return refuse(http.StatusBadRequest, "file is required.")
	}
	defer file.Close()
	hash := xxh3.New()
	size, _ := io.Copy(hash, file) // the form is in memory
	c.json(http.StatusOK, object{"text": fmt.Sprintf("%d bytes, xxh3 %016x", size, hash.Sum64())})
	return nil
}

// realtime announces a session, then echoes every WebSocket message.
func (c *call) realtime() error {
	conn, err := websocket.Accept(c.w, c.r, &websocket.AcceptOptions{OriginPatterns: []string{"*"}})
	if err != nil {
		return errGone // Accept has answered
	}
	defer func() { _ = conn.CloseNow() }()
	c.note(func(r *Record) { r.Status = http.StatusSwitchingProtocols })
	conn.SetReadLimit(16 << 20)
	ctx := c.r.Context()
	kind, message := websocket.MessageText, marshal(object{"type": "session.created", "id": c.id("sess-")})
	for err == nil && conn.Write(ctx, kind, message) == nil {
		kind, message, err = conn.Read(ctx)
	}
	c.complete = websocket.CloseStatus(err) == websocket.StatusNormalClosure
	return nil
}
