package kubetest

import (
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"warmpath/daemon/discovery/etcdtest"
	"warmpath/guards/polltest"
)

// Start runs the kube-apiserver and the etcd on PATH until the test ends, with RBAC and InferencePool v1.
// There is no controller, scheduler or kubelet. It takes several seconds, so let subtests share one.
func Start(t *testing.T) *Cluster {
	t.Helper()
	c, key := newCluster(t)
	definition := Definition(t, "inferencepools")
	dir := t.TempDir()
	host, port, _ := net.SplitHostPort(strings.TrimPrefix(c.URL, "https://"))
	keyFile := write(t, dir, "key", string(key))
	c.server = &realServer{cluster: c, log: filepath.Join(dir, "log"), args: []string{
		"--etcd-servers", etcdtest.Start(t).URL,
		"--bind-address", host, "--advertise-address", host, "--secure-port", port, "--endpoint-reconciler-type", "none",
		"--tls-cert-file", write(t, dir, "cert", string(c.CA)), "--tls-private-key-file", keyFile,
		"--token-auth-file", write(t, dir, "tokens", c.token+",admin,admin,system:masters\n"), "--authorization-mode", "RBAC",
		"--service-account-issuer", c.URL, "--service-account-key-file", keyFile, "--service-account-signing-key-file", keyFile,
		"--service-cluster-ip-range", "10.96.0.0/24",
		// It would wait for the account that a controller gives each namespace.
		"--disable-admission-plugins", "ServiceAccount",
	}}
	t.Cleanup(c.Kill)
	c.Restart()
	c.Kubectl("", "create", "--validate=false", "--filename", definition)
	polltest.Eventually(t, "InferencePools are served", func() bool { return c.call(http.MethodGet, poolsPath, nil) == nil })
	return c
}

// Definition returns the path of a custom resource's definition, inferencepools or httproutes, which make keeps beside the server.
func Definition(t *testing.T, plural string) string {
	t.Helper()
	program, err := exec.LookPath("kube-apiserver")
	if err != nil {
		t.Fatal("kube-apiserver is missing; `make test-picker` installs it and puts it on PATH")
	}
	return filepath.Join(filepath.Dir(program), "..", plural+".yaml")
}

// Kubectl runs kubectl as the administrator of a real server, and returns what it printed. A failure ends the test.
func (c *Cluster) Kubectl(stdin string, args ...string) string {
	c.t.Helper()
	command := exec.Command("kubectl", append([]string{"--kubeconfig", c.Kubeconfig, "--cache-dir", c.t.TempDir()}, args...)...)
	var stderr strings.Builder
	command.Stdin, command.Stderr = strings.NewReader(stdin), &stderr
	output, err := command.Output()
	if err != nil {
		c.t.Fatalf("kubectl %s: %v\n%s", strings.Join(args, " "), err, &stderr)
	}
	return strings.TrimSpace(string(output))
}

type realServer struct {
	cluster *Cluster
	args    []string
	log     string
	command *exec.Cmd
	exited  chan struct{}
}

func (s *realServer) start(t *testing.T) {
	t.Helper()
	log, err := os.Create(s.log)
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	command, exited := exec.Command("kube-apiserver", s.args...), make(chan struct{})
	command.Stdout, command.Stderr = log, log
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	s.command, s.exited = command, exited
	go func() {
		_ = command.Wait() // the log says more than the status
		close(exited)
	}()
	polltest.Within(3*time.Minute, func() bool {
		for _, path := range []string{"/readyz", "/api/v1/namespaces/" + Namespace} {
			if err = s.cluster.call(http.MethodGet, path, nil); err != nil {
				break
			}
		}
		select {
		case <-exited:
			return true
		default:
			return err == nil
		}
	})
	if err != nil {
		output, _ := os.ReadFile(s.log)
		t.Fatalf("kube-apiserver did not start: %v\n%s", err, output[max(0, len(output)-4096):])
	}
}

func (s *realServer) kill() {
	if s.command != nil {
		_ = s.command.Process.Kill() // it may have exited
		<-s.exited
	}
}
