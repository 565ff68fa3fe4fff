// Package load sends OpenAI requests at a rate that doesn't depend on the answers, and measures them.
package load

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/bytedance/sonic"
)

const maxAnswerBytes = 64 << 20

// Sample is the outcome of one chat or completion request.
type Sample struct {
	Err    error // set unless the answer was a whole 200
	Status int
	Header http.Header
	Text   string

	TTFT  time.Duration // until the first text; the whole answer if it isn't streamed
	Total time.Duration
	Gaps  []time.Duration // between events that carry text

	// From the answer's usage. A stream has it only with stream_options.include_usage.
	PromptTokens int
	OutputTokens int
	CachedTokens int
	CachedKnown  bool
}

// NewClient returns a client that keeps a connection for each concurrent request, and drops idle ones before an
// engine does.
func NewClient() *http.Client {
	return &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 1 << 14, IdleConnTimeout: 2 * time.Second, DisableCompression: true}}
}

// Send posts body to url, which includes the route, and reads the answer, streamed or not.
func Send(ctx context.Context, client *http.Client, url string, body []byte) Sample {
	return send(ctx, client, url, "", body, time.Now())
}

// send counts time from start, so that a sender that has fallen behind can't hide the delay.
func send(ctx context.Context, client *http.Client, url, key string, body []byte, start time.Time) Sample {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return Sample{Err: err}
	}
	request.Header.Set("Content-Type", "application/json")
	if key != "" {
		request.Header.Set("Authorization", "Bearer "+key)
	}
	response, err := client.Do(request)
	if err != nil {
		return Sample{Err: err, Total: time.Since(start)}
	}
	defer response.Body.Close()

	s := Sample{Status: response.StatusCode, Header: response.Header}
	answer := http.MaxBytesReader(nil, response.Body, maxAnswerBytes)
	switch {
	case s.Status != http.StatusOK:
		detail, _ := io.ReadAll(io.LimitReader(answer, 1024))
		s.Err = fmt.Errorf("status %d: %s", s.Status, bytes.TrimSpace(detail))
	case strings.HasPrefix(s.Header.Get("Content-Type"), "text/event-stream"):
		s.Err = s.readStream(answer, start)
	default:
		var whole []byte
		if whole, s.Err = io.ReadAll(answer); s.Err == nil {
			s.TTFT = time.Since(start)
			s.Text, _, s.Err = s.absorb(whole)
		}
	}
	s.Total = time.Since(start)
	return s
}

func (s *Sample) readStream(stream io.Reader, start time.Time) error {
	var text strings.Builder
	defer func() { s.Text = text.String() }()
	var previous time.Duration
	var finished bool
	lines := bufio.NewScanner(stream)
	lines.Buffer(nil, maxAnswerBytes)
	for lines.Scan() {
		data, isData := bytes.CutPrefix(lines.Bytes(), []byte("data:"))
		if data = bytes.TrimSpace(data); !isData || len(data) == 0 {
			continue
		}
		if string(data) == "[DONE]" {
			finished = true
			continue
		}
		now := time.Since(start)
		piece, last, err := s.absorb(data)
		if err != nil {
			return errors.Join(lines.Err(), err)
		}
		finished = finished || last
		if piece == "" {
			continue
		}
		if text.Len() == 0 {
			s.TTFT = now
		} else {
			s.Gaps = append(s.Gaps, now-previous)
		}
		previous = now
		text.WriteString(piece)
	}
	if err := lines.Err(); err != nil {
		return fmt.Errorf("the stream was cut: %w", err)
	}
	if !finished {
		return errors.New("the stream ended with no finish reason and no [DONE]")
	}
	return nil
}

// absorb takes the usage from an answer or one of its events, and returns its text.
func (s *Sample) absorb(data []byte) (text string, last bool, err error) {
	type message struct {
		Content string `json:"content"`
	}
	var answer struct {
		Error   any `json:"error"`
		Choices []struct {
			Text         string  `json:"text"`
			Delta        message `json:"delta"`
			Message      message `json:"message"`
			FinishReason string  `json:"finish_reason"`
		} `json:"choices"`
		Usage *struct {
			Prompt  int `json:"prompt_tokens"`
			Output  int `json:"completion_tokens"`
			Details *struct {
				Cached int `json:"cached_tokens"`
			} `json:"prompt_tokens_details"`
		} `json:"usage"`
	}
	if sonic.Unmarshal(data, &answer) != nil {
		return "", false, errors.New("the answer is not a completion in JSON")
	}
	if answer.Error != nil {
		return "", false, fmt.Errorf("error after status 200: %v", answer.Error)
	}
	if usage := answer.Usage; usage != nil {
		s.PromptTokens, s.OutputTokens = usage.Prompt, usage.Output
		if s.CachedKnown = usage.Details != nil; s.CachedKnown {
			s.CachedTokens = usage.Details.Cached
		}
	}
	for _, choice := range answer.Choices {
		text += choice.Text + choice.Delta.Content + choice.Message.Content
		last = last || choice.FinishReason != ""
	}
	return text, last, nil
}
