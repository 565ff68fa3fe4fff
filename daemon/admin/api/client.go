package api

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// DefaultAddress is where the admin listener is unless configured.
const DefaultAddress = "127.0.0.1:9190"

const (
	callTimeout    = 30 * time.Second
	maxAnswerBytes = 64 << 20
)

// Client calls one daemon's admin listener. It keeps no connection between calls,
// so it follows an upgrade and needs no closing.
type Client struct {
	base   string
	token  string
	http   *http.Client
	header http.Header
}

// NewClient takes a host and port or a URL (DefaultAddress if empty), and the admin token if there is one.
func NewClient(address, token string) (*Client, error) {
	base := cmp.Or(address, DefaultAddress)
	if !strings.Contains(base, "://") {
		base = "http://" + base
	}
	u, err := url.Parse(base)
	if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, fmt.Errorf("admin address %q is not HOST:PORT or an http(s) URL", address)
	}
	transport := &http.Transport{DisableKeepAlives: true}
	return &Client{strings.TrimRight(base, "/"), token, &http.Client{Transport: transport, Timeout: callTimeout}, nil}, nil
}

// WithHeader returns a client that adds header to its requests.
func (c *Client) WithHeader(header http.Header) *Client {
	with := *c
	with.header = header
	return &with
}

// WithTLS returns a client that connects with the given settings.
func (c *Client) WithTLS(config *tls.Config) *Client {
	with := *c
	with.http = &http.Client{Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: config}, Timeout: callTimeout}
	return &with
}

// Status returns the daemon's whole state.
func (c *Client) Status(ctx context.Context) (*Status, error) {
	var status Status
	if err := c.Call(ctx, http.MethodGet, "/api/status", nil, &status); err != nil {
		return nil, err
	}
	return &status, nil
}

// Endpoints lists the endpoints.
func (c *Client) Endpoints(ctx context.Context) ([]Endpoint, error) {
	var endpoints []Endpoint
	err := c.Call(ctx, http.MethodGet, "/api/endpoints", nil, &endpoints)
	return endpoints, err
}

// Add adds an endpoint.
func (c *Client) Add(ctx context.Context, target Target) ([]Endpoint, error) {
	return c.change(ctx, "/api/endpoints", target)
}

// Remove removes an endpoint that Add added.
func (c *Client) Remove(ctx context.Context, endpointURL string) ([]Endpoint, error) {
	return c.change(ctx, "/api/endpoints/remove", Target{URL: endpointURL})
}

// Drain closes an endpoint, or all those of a host, to new requests, and returns them.
func (c *Client) Drain(ctx context.Context, hostOrURL string) ([]Endpoint, error) {
	return c.change(ctx, "/api/endpoints/drain", Target{URL: hostOrURL})
}

// DrainAndMove is Drain, and has other endpoints continue the streams that they can.
func (c *Client) DrainAndMove(ctx context.Context, hostOrURL string) ([]Endpoint, error) {
	return c.change(ctx, "/api/endpoints/drain", Target{URL: hostOrURL, Move: true})
}

// Undrain undoes Drain.
func (c *Client) Undrain(ctx context.Context, hostOrURL string) ([]Endpoint, error) {
	return c.change(ctx, "/api/endpoints/undrain", Target{URL: hostOrURL})
}

func (c *Client) change(ctx context.Context, path string, target Target) ([]Endpoint, error) {
	body, err := json.Marshal(target)
	if err != nil {
		return nil, err
	}
	var endpoints []Endpoint
	err = c.Call(ctx, http.MethodPost, path, body, &endpoints)
	return endpoints, err
}

// Call sends a JSON body, if there is one, and decodes the answer. A refusal is an *Error.
func (c *Client) Call(ctx context.Context, method, path string, body []byte, answer any) error {
	request, err := http.NewRequestWithContext(ctx, method, c.base+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	maps.Copy(request.Header, c.header)
	if body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	if c.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.token)
	}
	response, err := c.http.Do(request)
	if err != nil {
		return fmt.Errorf("no answer from the daemon (is it running, with its admin listener there?): %w", err)
	}
	defer response.Body.Close()
	decoder := json.NewDecoder(io.LimitReader(response.Body, maxAnswerBytes))
	if response.StatusCode/100 != 2 {
		var envelope struct{ Error Error }
		if decoder.Decode(&envelope) != nil || envelope.Error.Message == "" {
			envelope.Error.Message = fmt.Sprintf("%s%s answered %s", c.base, path, response.Status)
		}
		envelope.Error.Status = response.StatusCode
		return &envelope.Error
	}
	if err := decoder.Decode(answer); err != nil {
		return fmt.Errorf("read the answer of %s%s: %w", c.base, path, err)
	}
	return nil
}
