// Package etcdtest runs a real, single-member etcd on loopback for tests.
package etcdtest

import (
	"context"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"warmpath/guards/polltest"
)

// Server is an etcd that keeps its address and data over Kill and Restart.
type Server struct {
	URL string

	t    testing.TB
	dir  string
	peer string
	cmd  *exec.Cmd
}

// Start runs the etcd on PATH until the test ends. It has an address of its own, where no outgoing
// connection can take its port while it is down.
func Start(t testing.TB) *Server {
	t.Helper()
	return StartAt(t, "127.0.0.79")
}

// StartAt is Start for a test that has a network of its own.
func StartAt(t testing.TB, ip string) *Server {
	t.Helper()
	if _, err := exec.LookPath("etcd"); err != nil {
		t.Fatal("etcd is missing (Debian: apt install etcd-server)")
	}
	s := &Server{URL: freeURL(t, ip), peer: freeURL(t, ip), t: t, dir: t.TempDir()}
	t.Cleanup(s.Kill)
	s.Restart()
	return s
}

func freeURL(t testing.TB, ip string) string {
	listener, err := net.Listen("tcp", ip+":0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	return "http://" + listener.Addr().String()
}

// Restart starts a killed server and waits until it answers.
func (s *Server) Restart() {
	s.t.Helper()
	log, err := os.Create(filepath.Join(s.dir, "log"))
	if err != nil {
		s.t.Fatal(err)
	}
	defer log.Close()
	s.cmd = exec.Command("etcd", "--data-dir", filepath.Join(s.dir, "data"),
		"--listen-client-urls", s.URL, "--advertise-client-urls", s.URL,
		"--listen-peer-urls", s.peer, "--initial-advertise-peer-urls", s.peer, "--initial-cluster", "default="+s.peer)
	s.cmd.Stdout, s.cmd.Stderr = log, log
	s.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := s.cmd.Start(); err != nil {
		s.t.Fatal(err)
	}
	if !polltest.Within(time.Minute, s.answers) {
		output, _ := os.ReadFile(log.Name())
		s.t.Fatalf("etcd did not start:\n%s", output)
	}
}

func (s *Server) answers() bool {
	client, err := s.dial()
	if err != nil {
		return false
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_, err = client.Get(ctx, "ready")
	return err == nil
}

func (s *Server) dial() (*clientv3.Client, error) {
	return clientv3.New(clientv3.Config{Endpoints: []string{s.URL}, Logger: zap.NewNop()})
}

// Client returns a client that closes with the test.
func (s *Server) Client() *clientv3.Client {
	s.t.Helper()
	client, err := s.dial()
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(func() { client.Close() })
	return client
}

// Kill ends the server with SIGKILL.
func (s *Server) Kill() {
	if s.cmd != nil && s.cmd.Process != nil {
		_ = s.cmd.Process.Kill()
		_ = s.cmd.Wait()
		s.cmd = nil
	}
}

// Wipe deletes a killed server's data.
func (s *Server) Wipe() {
	if err := os.RemoveAll(filepath.Join(s.dir, "data")); err != nil {
		s.t.Fatal(err)
	}
}
