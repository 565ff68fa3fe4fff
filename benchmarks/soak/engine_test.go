//go:build soak

package soak

import (
	"bufio"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
)

// engineProcess is a simulated engine in a process of its own, which signals can kill and stop.
type engineProcess struct {
	url, dir string
	args     []string
	command  *exec.Cmd
	// ended gets the result of waiting for command.
	ended chan error
}

func startEngine(t testing.TB, args ...string) *engineProcess {
	// On an address of its own, its port stays free while it is dead.
	e := &engineProcess{dir: t.TempDir(), url: fmt.Sprintf("http://127.%d.%d.1:0", 1+rand.IntN(254), rand.IntN(256))}
	e.args = append([]string{filepath.Join(filepath.Dir(program(t)), "warmpath-bench"), "engine",
		"--prefill-rate", "500000", "--cache-tokens", "100000",
		"--events-bind", "ipc://" + filepath.Join(e.dir, "events"), "--events-replay", "ipc://" + filepath.Join(e.dir, "replay")}, args...)
	t.Cleanup(func() {
		if err := e.kill(); err != nil {
			t.Errorf("stop an engine: %v", err)
		}
	})
	if err := e.start(); err != nil {
		t.Fatal(err)
	}
	return e
}

func (e *engineProcess) start() error {
	os.Remove(filepath.Join(e.dir, "events"))
	os.Remove(filepath.Join(e.dir, "replay"))
	command := exec.Command(e.args[0], append(e.args[1:], "--listen", strings.TrimPrefix(e.url, "http://"))...)
	command.Stderr, command.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	out, err := command.StdoutPipe()
	if err != nil {
		return err
	}
	started, ended := make(chan error), make(chan error, 1)
	go func() {
		// Pdeathsig follows the thread that started the process, so that thread must outlive it.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := command.Start()
		if started <- err; err == nil {
			ended <- command.Wait()
		}
	}()
	if err := <-started; err != nil {
		return err
	}
	e.command, e.ended = command, ended
	line, err := bufio.NewReader(out).ReadString('\n')
	if err != nil {
		return fmt.Errorf("the engine did not start: %w", err)
	}
	// Only the first start writes it, since the daemon's faults read it at any time.
	if url := strings.TrimSpace(line); url != e.url {
		e.url = url
	}
	return nil
}

// kill fails if the engine had ended on its own.
func (e *engineProcess) kill() error {
	if e.command == nil {
		return nil
	}
	err := e.command.Process.Kill()
	cause := <-e.ended
	if e.command = nil; err != nil {
		return fmt.Errorf("the engine at %s had ended already: %w", e.url, errors.Join(cause, err))
	}
	return nil
}

// control calls the simulation's own routes.
func (e *engineProcess) control(method, body string) error {
	request, err := http.NewRequest(method, e.url+"/sim/faults", strings.NewReader(body))
	if err != nil {
		return err
	}
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("the engine answered %s to the fault %s", response.Status, body)
	}
	return nil
}
