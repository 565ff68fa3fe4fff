//go:build real

package kubernetes

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	health "google.golang.org/grpc/health/grpc_health_v1"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/daemontest"
	"warmpath/daemon/discovery/kubetest"
	"warmpath/guards/polltest"
)

const adminToken = "a-token-for-the-test"

// ownIP is a loopback address on which the manifests' fixed ports are free.
func ownIP() string {
	return fmt.Sprintf("127.%d.%d.%d", 1+rand.IntN(254), rand.IntN(256), 1+rand.IntN(254))
}

type container struct {
	Args  []string
	Ports []struct {
		Name          string
		ContainerPort int
	}
	VolumeMounts                  []struct{ Name, MountPath string }
	LivenessProbe, ReadinessProbe probe
}

type probe struct {
	HTTPGet *struct{ Path, Port string }
	GRPC    *struct {
		Port    int
		Service string
	}
}

type volume struct {
	Name      string
	ConfigMap struct{ Name string }
	Secret    struct{ SecretName string }
}

// pod is the daemon, run as a kubelet would run a Deployment's container.
type pod struct {
	container
	t        *testing.T
	cluster  *kubetest.Cluster
	name, ip string
	client   *http.Client
}

func get(t *testing.T, c *kubetest.Cluster, kind, name, field string, into any) {
	t.Helper()
	if err := json.Unmarshal([]byte(c.Kubectl("", "get", kind, name, "--output", "jsonpath={"+field+"}")), into); err != nil {
		t.Fatalf("%s of the %s %s: %v", field, kind, name, err)
	}
}

func put(t *testing.T, path, content string) {
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600)); err != nil {
		t.Fatal(err)
	}
}

// runDeployment gives the container its arguments, its volumes under a temporary root, and its service account where
// client-go looks for it, in a mount namespace of its own. Its listeners are moved to one loopback address.
func runDeployment(t *testing.T, c *kubetest.Cluster, name string) *pod {
	var spec struct {
		ServiceAccountName string
		Containers         []container
		Volumes            []volume
	}
	get(t, c, "deployment", name, ".spec.template.spec", &spec)
	p := &pod{container: spec.Containers[0], t: t, cluster: c, name: name, ip: ownIP(), client: &http.Client{Timeout: polltest.Patience}}
	root := t.TempDir()
	local := strings.NewReplacer("/etc/", root+"/etc/", `listen: ":`, `listen: "`+p.ip+":")
	for _, mount := range p.VolumeMounts {
		v := spec.Volumes[slices.IndexFunc(spec.Volumes, func(v volume) bool { return v.Name == mount.Name })]
		var texts map[string]string
		var secrets map[string][]byte
		if v.ConfigMap.Name != "" {
			get(t, c, "configmap", v.ConfigMap.Name, ".data", &texts)
		} else if v.Secret.SecretName != "" {
			get(t, c, "secret", v.Secret.SecretName, ".data", &secrets)
		}
		for file, text := range texts {
			put(t, filepath.Join(root, mount.MountPath, file), local.Replace(text))
		}
		for file, secret := range secrets {
			put(t, filepath.Join(root, mount.MountPath, file), string(secret))
		}
	}
	token := c.Kubectl("", "create", "token", spec.ServiceAccountName)
	for file, content := range map[string]string{"token": token, "ca.crt": string(c.CA), "namespace": kubetest.Namespace} {
		put(t, filepath.Join(root, "run/secrets/kubernetes.io/serviceaccount", file), content)
	}

	args := []string{"--map-root-user", "--mount", "sh", "-c", `mount -n --bind "$0" /var/run && exec "$@"`, root + "/run", daemontest.Build(t)}
	for _, arg := range p.Args {
		args = append(args, local.Replace(arg))
	}
	server, _ := url.Parse(c.URL)
	command := exec.Command("unshare", args...)
	command.Env = []string{
		"PATH=" + os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0", "KUBERNETES_SERVICE_HOST=" + server.Hostname(), "KUBERNETES_SERVICE_PORT=" + server.Port(),
	}
	var log strings.Builder
	command.Stdout, command.Stderr = &log, &log
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		p.client.CloseIdleConnections()
		if err := errors.Join(command.Process.Signal(syscall.SIGTERM), command.Wait()); err != nil || t.Failed() {
			t.Errorf("the daemon ended with %v:\n%s", err, &log)
		}
	})
	return p
}

func (p *pod) address(port string) string {
	for _, declared := range p.Ports {
		if declared.Name == port {
			return fmt.Sprint(p.ip, ":", declared.ContainerPort)
		}
	}
	p.t.Fatalf("the container has no port named %q", port)
	return ""
}

// service returns the address that the pod's Service leads to.
func (p *pod) service() string {
	var spec struct {
		Selector map[string]string
		Ports    []struct{ TargetPort string }
	}
	var labels map[string]string
	get(p.t, p.cluster, "service", p.name, ".spec", &spec)
	get(p.t, p.cluster, "deployment", p.name, ".spec.template.metadata.labels", &labels)
	if !maps.Equal(spec.Selector, labels) {
		p.t.Errorf("the Service selects %v, and the pods have %v", spec.Selector, labels)
	}
	return p.address(spec.Ports[0].TargetPort)
}

// awaitEndpoint waits for both probes to pass, and checks that the engine is the whole fleet.
func (p *pod) awaitEndpoint(engineURL string) {
	polltest.Eventually(p.t, "liveness", func() bool { return p.passes(p.LivenessProbe) })
	polltest.Eventually(p.t, "readiness", func() bool { return p.passes(p.ReadinessProbe) })
	var status api.Status
	admin, err := api.NewClient(p.address("admin"), adminToken)
	if err == nil {
		err = admin.Call(p.t.Context(), http.MethodGet, "/api/status", nil, &status)
	}
	if err != nil || len(status.Endpoints) != 1 || status.Endpoints[0].URL != engineURL || status.Discovery[0].Error != "" {
		p.t.Fatalf("%v: %+v", err, status)
	}
}

func (p *pod) passes(probe probe) bool {
	if get := probe.HTTPGet; get != nil {
		return daemontest.Read(p.client.Get("http://"+p.address(get.Port)+get.Path)).Status == http.StatusOK //nolint:bodyclose // Read closes it
	}
	return p.serves(fmt.Sprint(p.ip, ":", probe.GRPC.Port), insecure.NewCredentials(), probe.GRPC.Service)
}

func (p *pod) serves(address string, security credentials.TransportCredentials, service string) bool {
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(security), grpc.WithNoProxy())
	if err != nil {
		p.t.Fatal(err)
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(p.t.Context(), polltest.Patience)
	defer cancel()
	answer, _ := health.NewHealthClient(conn).Check(ctx, &health.HealthCheckRequest{Service: service})
	return answer.GetStatus() == health.HealthCheckResponse_SERVING
}

// wantExtProc connects as a gateway does, over TLS that it doesn't verify.
func (p *pod) wantExtProc(address string) {
	if !p.serves(address, credentials.NewTLS(&tls.Config{InsecureSkipVerify: true}), "envoy.service.ext_proc.v3.ExternalProcessor") {
		p.t.Errorf("ext_proc is not served at %s", address)
	}
}
