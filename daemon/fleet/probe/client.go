// Package probe asks one engine about its health, models, routes and load. It never makes it generate.
package probe

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"sync"
	"syscall"
	"time"
)

const (
	// maxAnswerBytes is about ten times vLLM's OpenAPI document, the largest thing asked for.
	maxAnswerBytes = 16 << 20
	// Engines close idle connections after 5 s.
	idleTimeout = 2 * time.Second
)

// Options say how to reach an engine.
type Options struct {
	// BaseURL has no trailing slash.
	BaseURL string
	// Socket, if set, is the Unix socket to dial whatever the URL's host.
	Socket string
	Key    string
	TLS    *tls.Config
}

// Client probes one engine. Callers bound each call by its context.
type Client struct {
	base      string
	key       string
	transport *http.Transport
}

// New returns a Client. It uses no proxy and follows no redirect elsewhere, so the key goes to the engine alone.
func New(opts Options) *Client {
	var dialer net.Dialer
	transport := &http.Transport{
		TLSClientConfig:        opts.TLS,
		TLSHandshakeTimeout:    time.Minute,
		IdleConnTimeout:        idleTimeout,
		MaxIdleConnsPerHost:    4,
		MaxResponseHeaderBytes: 64 << 10,
		// Python exporters would gzip every page on the engine's event loop, and inflating it costs more than reading it.
		DisableCompression: true,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			if opts.Socket != "" {
				network, address = "unix", opts.Socket
			}
			return dialer.DialContext(ctx, network, address)
		},
	}
	return &Client{opts.BaseURL, opts.Key, transport}
}

// Close closes the idle connections.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// StatusError is an answer other than 2xx.
type StatusError struct {
	Path   string
	Status int
	keyed  bool
}

func (e *StatusError) Error() string {
	message := fmt.Sprintf("%s answered %d", e.Path, e.Status)
	switch {
	case !Unauthorized(e):
		return message
	case e.keyed:
		return message + ": the engine refuses the configured API key"
	default:
		return message + ": the engine wants an API key; set api_key for this endpoint"
	}
}

func hasStatus(err error, statuses ...int) bool {
	if e, ok := errors.AsType[*StatusError](err); ok {
		for _, status := range statuses {
			if e.Status == status {
				return true
			}
		}
	}
	return false
}

// Absent reports whether the engine lacks the route. llama.cpp says so with a 501.
func Absent(err error) bool {
	return hasStatus(err, http.StatusNotFound, http.StatusMethodNotAllowed, http.StatusNotImplemented)
}

// Unauthorized reports whether the engine wants another key.
func Unauthorized(err error) bool {
	return hasStatus(err, http.StatusUnauthorized, http.StatusForbidden)
}

// Refused reports whether nothing listens at the engine's address.
func Refused(err error) bool {
	return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ENOENT)
}

// errUnusable marks a 2xx whose body is not what was asked for.
var errUnusable = errors.New("unusable answer")

// Answered reports whether the engine gave an error status or an unusable body, as opposed to no answer.
func Answered(err error) bool {
	_, ok := errors.AsType[*StatusError](err)
	return ok || errors.Is(err, errUnusable)
}

// OurFault reports whether this process lacked the means to ask, which says nothing of the engine.
func OurFault(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOBUFS) ||
		errors.Is(err, context.Canceled)
}

// Health succeeds if the engine says that it can serve.
func (c *Client) Health(ctx context.Context, path string) error {
	return c.call(ctx, http.MethodGet, path, nil, func([]byte, http.Header) {})
}

// Connect succeeds if the engine accepts a connection. It sends no request, so it leaves no line in a log.
func (c *Client) Connect(ctx context.Context) error {
	base, err := url.Parse(c.base)
	if err != nil {
		return err
	}
	conn, err := c.transport.DialContext(ctx, "tcp", net.JoinHostPort(base.Hostname(), cmp.Or(base.Port(), base.Scheme)))
	if err != nil {
		return err
	}
	return conn.Close()
}

// do returns a copy of a 2xx answer's body.
func (c *Client) do(ctx context.Context, method, path string, body []byte) (answer []byte, err error) {
	err = c.call(ctx, method, path, body, func(lent []byte, _ http.Header) { answer = bytes.Clone(lent) })
	return answer, err
}

// answerBuffers are reused because growing a buffer for each metrics page cost more than the rest of a scrape.
var answerBuffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// call lends a 2xx answer to use, which must not keep its bytes.
func (c *Client) call(ctx context.Context, method, path string, body []byte, use func(answer []byte, header http.Header)) error {
	request, err := http.NewRequestWithContext(ctx, method, c.base+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("User-Agent", "warmpath-probe")
	if body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	if c.key != "" {
		request.Header.Set("Authorization", "Bearer "+c.key)
	}
	response, err := c.transport.RoundTrip(request)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	defer response.Body.Close()
	answer := answerBuffers.Get().(*bytes.Buffer)
	defer answerBuffers.Put(answer)
	answer.Reset()
	answer.Grow(int(min(max(response.ContentLength, 0), maxAnswerBytes)) + bytes.MinRead)
	_, err = answer.ReadFrom(io.LimitReader(response.Body, maxAnswerBytes+1))
	switch {
	case response.StatusCode == http.StatusTemporaryRedirect && redirectsToSlash(response, request.URL):
		// Starlette sends /metrics to /metrics/ where the exporter is a mounted application.
		return c.call(ctx, method, path+"/", body, use)
	case response.StatusCode/100 != 2:
		return &StatusError{path, response.StatusCode, c.key != ""}
	case err != nil:
		return fmt.Errorf("%s: %w", path, err)
	case answer.Len() > maxAnswerBytes:
		return fmt.Errorf("%s: %w: over %d MiB", path, errUnusable, maxAnswerBytes>>20)
	}
	use(answer.Bytes(), response.Header)
	return nil
}

func redirectsToSlash(response *http.Response, from *url.URL) bool {
	to, err := response.Location()
	return err == nil && to.Path == from.Path+"/" && from.Path[len(from.Path)-1] != '/'
}
