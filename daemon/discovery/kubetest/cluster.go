// Package kubetest gives tests a Kubernetes API server on loopback, real or simulated, and plays its kubelets.
package kubetest

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"k8s.io/client-go/util/cert"

	"warmpath/guards/polltest"
)

const (
	// Namespace holds the pods and pools.
	Namespace = "default"
	// ActivePorts is the annotation by which a pod serves only some of its pool's ports.
	ActivePorts = "inference.networking.k8s.io/active-ports"

	podsPath  = "/api/v1/namespaces/" + Namespace + "/pods"
	poolsPath = "/apis/inference.networking.k8s.io/v1/namespaces/" + Namespace + "/inferencepools"
)

// Cluster is an API server that keeps its address and its objects over Kill and Restart.
type Cluster struct {
	URL string
	// CA is the PEM that its certificate is checked with.
	CA []byte
	// Kubeconfig is the path of a file for its administrator.
	Kubeconfig string

	t      *testing.T
	token  string
	client *http.Client
	server interface {
		start(*testing.T)
		kill()
	}
}

// For returns the same cluster for a subtest, which its failures then end.
func (c *Cluster) For(t *testing.T) *Cluster {
	shared := *c
	shared.t = t
	return &shared
}

// Kill ends the API server at once.
func (c *Cluster) Kill() {
	c.server.kill()
	c.client.CloseIdleConnections()
}

// Restart starts a killed API server, and waits until it answers.
func (c *Cluster) Restart() { c.server.start(c.t) }

// KubeconfigFor writes a kubeconfig with that bearer token, and returns its path.
func (c *Cluster) KubeconfigFor(token string) string {
	return write(c.t, c.t.TempDir(), "kubeconfig", fmt.Sprintf(`apiVersion: v1
kind: Config
current-context: test
contexts:
  - name: test
    context: {cluster: test, user: test, namespace: %s}
clusters:
  - name: test
    cluster: {server: "%s", certificate-authority-data: %s}
users:
  - name: test
    user: {token: %s}
`, Namespace, c.URL, base64.StdEncoding.EncodeToString(c.CA), token))
}

// Labels are a pod's labels, or those that a pool selects.
type Labels = map[string]string

// Pod is a pod as its kubelet would report it.
type Pod struct {
	Name string
	// IP is where its engine listens. Any address in 127.0.0.0/8 will do.
	IP          string
	Labels      Labels
	Annotations map[string]string
	NotReady    bool
	// Phase is Running unless set.
	Phase string
}

type object = map[string]any

// PutPod creates or changes a pod.
func (c *Cluster) PutPod(p Pod) {
	c.t.Helper()
	ready := "True"
	if p.NotReady {
		ready = "False"
	}
	// A pod that is on no node would be deleted without a grace period.
	c.apply(podsPath+"/"+p.Name, object{
		"apiVersion": "v1", "kind": "Pod", "metadata": object{"name": p.Name, "labels": p.Labels, "annotations": p.Annotations},
		"spec": object{"nodeName": "node", "containers": []object{{"name": "engine", "image": "engine"}}},
	})
	status := object{"phase": cmp.Or(p.Phase, "Running"), "conditions": []object{{"type": "Ready", "status": ready}}}
	if p.IP != "" {
		status["podIP"], status["podIPs"] = p.IP, []object{{"ip": p.IP}}
	}
	c.apply(podsPath+"/"+p.Name+"/status", object{"apiVersion": "v1", "kind": "Pod", "metadata": object{"name": p.Name}, "status": status})
}

// TerminatePod begins a pod's grace period, as kubectl delete does. The pod stays until RemovePod.
func (c *Cluster) TerminatePod(name string) {
	c.t.Helper()
	c.must(http.MethodDelete, podsPath+"/"+name+"?gracePeriodSeconds=600", nil)
}

// RemovePod deletes a pod at once, as its kubelet does when it has ended.
func (c *Cluster) RemovePod(name string) {
	c.t.Helper()
	c.must(http.MethodDelete, podsPath+"/"+name+"?gracePeriodSeconds=0", nil)
}

// PutPool creates or changes an InferencePool.
func (c *Cluster) PutPool(name string, selector Labels, ports ...int) {
	c.t.Helper()
	var targets []object
	for _, port := range ports {
		targets = append(targets, object{"number": port})
	}
	c.apply(poolsPath+"/"+name, object{
		"apiVersion": "inference.networking.k8s.io/v1", "kind": "InferencePool", "metadata": object{"name": name},
		"spec": object{"selector": object{"matchLabels": selector}, "targetPorts": targets},
	})
}

// RemovePool deletes an InferencePool.
func (c *Cluster) RemovePool(name string) {
	c.t.Helper()
	c.must(http.MethodDelete, poolsPath+"/"+name, nil)
}

func (c *Cluster) apply(path string, o object) {
	c.t.Helper()
	body, _ := json.Marshal(o)
	c.must(http.MethodPatch, path+"?fieldManager=kubetest&force=true", body)
}

func (c *Cluster) must(method, path string, body []byte) {
	c.t.Helper()
	if err := c.call(method, path, body); err != nil {
		c.t.Fatal(err)
	}
}

func (c *Cluster) call(method, path string, body []byte) error {
	request, err := http.NewRequest(method, c.URL+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+c.token)
	request.Header.Set("Content-Type", "application/apply-patch+yaml")
	response, err := c.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if answer, _ := io.ReadAll(response.Body); response.StatusCode/100 != 2 {
		return fmt.Errorf("%s %s: %s: %s", method, path, response.Status, answer)
	}
	return nil
}

// freeAddress is on an IP address of its own, where no outgoing connection can take the port while the server is down.
func freeAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.64:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	return listener.Addr().String()
}

func write(t *testing.T, dir, name, content string) string {
	path := filepath.Join(dir, name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// newCluster makes the address and the credentials of a server that has yet to start, and returns its key as PEM.
func newCluster(t *testing.T) (c *Cluster, key []byte) {
	address := freeAddress(t)
	host, _, _ := net.SplitHostPort(address)
	certificate, key, err := cert.GenerateSelfSignedCertKey(host, nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(certificate)
	c = &Cluster{
		URL: "https://" + address, CA: certificate, t: t, token: "token-" + rand.Text(),
		client: &http.Client{Timeout: polltest.Patience, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}},
	}
	c.Kubeconfig = c.KubeconfigFor(c.token)
	return c, key
}
