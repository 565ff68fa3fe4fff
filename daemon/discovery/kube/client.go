package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"path/filepath"
	"strings"
	"sync"
	"unicode"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"warmpath/assets/textfile"
)

const (
	maxKubeconfigMiB = 4
	maxErrorBytes    = 4096
	ownNamespaceFile = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
)

// silenceKlog keeps client-go's lines, which follow neither log.level nor log.format, off standard error.
// Each failure that matters also fails a request, and is reported then.
var silenceKlog = sync.OnceFunc(func() { klog.SetSlogLogger(slog.New(slog.DiscardHandler)) })

// client reads one namespace of one API server.
type client struct {
	http      *http.Client
	server    *url.URL
	namespace string
	// sending bounds the requests that wait for their heads, the abandoned ones included.
	sending chan struct{}
}

// newClient reads the credentials, and connects to nothing.
func newClient(q Query, sending chan struct{}) (*client, error) {
	silenceKlog()
	load := inCluster
	if q.Kubeconfig != "" {
		load = fromKubeconfig
	}
	config, namespace, err := load(q)
	if err != nil {
		return nil, err
	}
	config.UserAgent = "warmpath"
	if config.ExecProvider != nil {
		config.ExecProvider.StdinUnavailable = true
	}
	c := &client{namespace: namespace, sending: sending}
	if c.server, _, err = rest.DefaultServerUrlFor(config); err != nil {
		return nil, fmt.Errorf("the API server's address: %w", err)
	}
	if c.http, err = rest.HTTPClientFor(config); err != nil {
		return nil, fmt.Errorf("the credentials for %s: %w", c.server.Redacted(), err)
	}
	return c, nil
}

func inCluster(q Query) (config *rest.Config, namespace string, err error) {
	config, err = rest.InClusterConfig()
	switch {
	case errors.Is(err, rest.ErrNotInCluster):
		return nil, "", errors.New("this process is not in a pod (KUBERNETES_SERVICE_HOST is unset); set kubeconfig")
	case err != nil:
		return nil, "", fmt.Errorf("the pod's service account: %w; leave automountServiceAccountToken on", err)
	case q.Namespace != "":
		return config, q.Namespace, nil
	}
	own, err := textfile.ReadFile(ownNamespaceFile, 1)
	if err != nil {
		return nil, "", fmt.Errorf("the pod's namespace: %w; set namespace", err)
	}
	return config, strings.TrimSpace(string(own)), nil
}

// fromKubeconfig uses that one file, where client-go's usual loader would fall back on the pod's account.
func fromKubeconfig(q Query) (config *rest.Config, namespace string, err error) {
	text, err := textfile.ReadFile(q.Kubeconfig, maxKubeconfigMiB)
	if err != nil {
		return nil, "", fmt.Errorf("kubeconfig: %w", err)
	}
	defer func() {
		if err != nil {
			err = fmt.Errorf("kubeconfig %s: %w", q.Kubeconfig, err)
		}
	}()
	file, err := clientcmd.Load(text)
	if err != nil {
		return nil, "", err
	}
	if file.CurrentContext == "" {
		return nil, "", errors.New("it has no current-context; choose one with kubectl config use-context")
	}
	dir, err := filepath.Abs(filepath.Dir(q.Kubeconfig))
	if err == nil {
		err = clientcmd.ResolveConfigPaths(file, dir)
	}
	if err != nil {
		return nil, "", err
	}
	var overrides clientcmd.ConfigOverrides
	overrides.Context.Namespace = q.Namespace
	chosen := clientcmd.NewNonInteractiveClientConfig(*file, file.CurrentContext, &overrides, nil)
	if config, err = chosen.ClientConfig(); err != nil {
		return nil, "", err
	}
	namespace, _, err = chosen.Namespace()
	return config, namespace, err
}

func (c *client) close() { utilnet.CloseIdleConnectionsFor(c.http.Transport) }

// get returns the body of a 200, which ends with ctx.
func (c *client) get(ctx context.Context, r resource, params url.Values) (io.ReadCloser, error) {
	address := c.server.JoinPath(r.api, "namespaces", c.namespace, r.plural)
	address.RawQuery = params.Encode()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address.String(), nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Accept", "application/json")
	response, err := c.send(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	var refusal status
	_ = json.NewDecoder(io.LimitReader(response.Body, maxErrorBytes)).Decode(&refusal) // a proxy's page has no message
	refusal.Code = response.StatusCode
	if refusal.Code == http.StatusNotFound && r.whenAbsent != "" {
		refusal.Message = r.whenAbsent
	}
	return nil, refusal
}

// send gives up when the request's context ends, which client-go doesn't while a credential plugin runs.
func (c *client) send(request *http.Request) (*http.Response, error) {
	ctx := request.Context()
	select {
	case c.sending <- struct{}{}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	var response *http.Response
	done := make(chan error, 1)
	go func() {
		defer func() { <-c.sending }()
		var err error
		response, err = c.http.Do(request) //nolint:bodyclose // by the caller, or by the end of ctx
		done <- err
	}()
	select {
	case err := <-done:
		if wrapped, ok := errors.AsType[*url.Error](err); ok {
			err = wrapped.Err // the URL's parameters would bury the cause
		}
		return response, err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// status is the API server's account of a failure.
type status struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

func (s status) Error() string {
	// The message goes to terminals, so it is kept to one bounded line without control characters.
	message := strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, s.Message)
	return fmt.Sprintf("%d %.500s", s.Code, cmp.Or(message, http.StatusText(s.Code)))
}
