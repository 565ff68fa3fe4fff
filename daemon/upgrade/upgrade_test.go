package upgrade

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"warmpath/guards/polltest"
)

const patience = time.Minute

// TestMain doubles as a small service that can upgrade itself. See toy.
func TestMain(m *testing.M) {
	if dir := os.Getenv("UPGRADE_TEST_DIR"); dir != "" {
		time.AfterFunc(3*patience, func() { os.Exit(9) })
		if err := toy(dir); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	os.Exit(m.Run())
}

// toy answers commands, a line each. The file "behaviour" stands for the binary that is installed.
func toy(dir string) (err error) {
	content, _ := os.ReadFile(filepath.Join(dir, "behaviour"))
	behaviour := string(content)
	if behaviour == "crash" {
		os.Exit(3)
	}
	p, err := New(Options{})
	if err != nil {
		return err
	}
	defer func() { p.Close(err) }()
	var memory atomic.Value
	var open atomic.Int64
	memory.Store("nothing")
	part := Part{
		Name: "memory", Version: 1, Resend: time.Millisecond,
		Export: func() []byte { return []byte(memory.Load().(string)) },
		Import: func(data []byte) error { memory.Store(string(data)); return nil },
	}
	if behaviour == "new format" {
		part.Version++
	}
	if err := p.Attach(Service{Parts: []Part{part}, Inflight: func() map[string]int { return map[string]int{"e": int(open.Load())} }}); err != nil {
		return err
	}
	switch behaviour {
	case "refuse":
		return errors.New("line 3: unknown key")
	case "hang":
		select {}
	}
	var file *os.File
	if p.Inherited() {
		file = p.Files("listener")[0]
	} else {
		file = os.NewFile(3, "listener")
	}
	listener, err := net.FileListener(file)
	if err != nil {
		return err
	}
	if err := p.Ready(); err != nil {
		return err
	}
	go p.Watchdog(context.Background(), func() {})

	answer := func(conn net.Conn, command, argument string) any {
		switch command {
		case "remember":
			memory.Store(argument)
		case "recall":
			return memory.Load()
		case "elsewhere":
			return p.Elsewhere("e")
		case "sockets":
			entries, _ := os.ReadDir("/proc/self/fd")
			return len(slices.DeleteFunc(entries, func(entry os.DirEntry) bool {
				target, _ := os.Readlink("/proc/self/fd/" + entry.Name())
				return !strings.HasPrefix(target, "socket:")
			}))
		case "refuse-reload":
			p.Reloading()
			p.Reloaded(errors.New("bad\nMAINPID=1"))
		case "stop":
			p.Stopping(time.Minute)
		case "upgrade":
			raw, _ := conn.(*net.TCPConn).SyscallConn()
			_ = raw.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETFD, 0) }) // as netpoll leaves it
			p.opts.Timeout, _ = time.ParseDuration(argument)
			pid, err := p.Upgrade(context.Background(), map[string][]*os.File{"listener": {file}})
			if err != nil {
				return err
			}
			listener.Close()
			return pid
		}
		return os.Getpid()
	}
	for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
		open.Add(1)
		go func() {
			defer open.Add(-1)
			defer conn.Close()
			for lines := bufio.NewScanner(conn); lines.Scan() && lines.Text() != "bye"; {
				command, argument, _ := strings.Cut(lines.Text(), " ")
				fmt.Fprintln(conn, answer(conn, command, argument))
			}
		}()
	}
	for open.Load() > 0 {
		time.Sleep(time.Millisecond)
	}
	return nil
}

// rig plays systemd to the toy.
type rig struct {
	t       *testing.T
	dir     string
	address string
	notices *net.UnixConn
	first   *exec.Cmd
}

func startToy(t *testing.T, supervised bool) *rig {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	file, _ := listener.(*net.TCPListener).File()
	defer file.Close()
	r := &rig{t: t, dir: t.TempDir(), address: listener.Addr().String(), first: exec.Command(os.Args[0])}
	r.first.Env = []string{"UPGRADE_TEST_DIR=" + r.dir, "GORACE=atexit_sleep_ms=0"}
	if supervised {
		name := "@upgrade-test-" + r.address
		if r.notices, err = net.ListenUnixgram("unixgram", &net.UnixAddr{Name: name}); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { r.notices.Close() })
		raw, _ := r.notices.SyscallConn()
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PASSCRED, 1) })
		r.first.Env = append(r.first.Env, "NOTIFY_SOCKET="+name, "WATCHDOG_USEC=400000")
		r.first.Path, r.first.Args = "/bin/sh", []string{"sh", "-c", `WATCHDOG_PID=$$ exec "$0"`, os.Args[0]}
	}
	r.first.ExtraFiles, r.first.Stderr = []*os.File{file}, os.Stderr
	r.first.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := r.first.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = syscall.Kill(-r.first.Process.Pid, syscall.SIGKILL) // the group holds the successors too
		_ = r.first.Wait()
	})
	return r
}

func (r *rig) install(behaviour string) {
	if err := os.WriteFile(filepath.Join(r.dir, "behaviour"), []byte(behaviour), 0o600); err != nil {
		r.t.Fatal(err)
	}
}

type session struct {
	t *testing.T
	net.Conn
}

func (r *rig) connect() session {
	conn, err := net.Dial("tcp", r.address)
	if err != nil {
		r.t.Fatal(err)
	}
	r.t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(patience))
	return session{r.t, conn}
}

func (s session) say(command string) string {
	s.t.Helper()
	fmt.Fprintln(s, command)
	reply, err := bufio.NewReader(s).ReadString('\n')
	if err != nil {
		s.t.Fatalf("%s: %v", command, err)
	}
	return strings.TrimSpace(reply)
}

// await ends at the connection's deadline.
func (s session) await(command, want string) {
	s.t.Helper()
	polltest.Eventually(s.t, command+" to give "+want, func() bool { return s.say(command) == want })
}

// awaitNotice skips to the next notice that contains want, and returns it with its sender.
func (r *rig) awaitNotice(want string) (notice, pid string) {
	r.t.Helper()
	_ = r.notices.SetDeadline(time.Now().Add(patience))
	for data, control := make([]byte, 4096), make([]byte, 128); ; {
		n, controlBytes, _, _, err := r.notices.ReadMsgUnix(data, control)
		if err != nil {
			r.t.Fatalf("no notice with %s: %v", want, err)
		}
		messages, _ := unix.ParseSocketControlMessage(control[:controlBytes])
		if sender, _ := unix.ParseUnixCredentials(&messages[0]); strings.Contains(string(data[:n]), want) {
			return string(data[:n]), fmt.Sprint(sender.Pid)
		}
	}
}

func TestSuccessorsTakeOverWhilePredecessorsFinish(t *testing.T) {
	r := startToy(t, false)
	first := r.connect()
	first.say("remember one")
	sockets := first.say("sockets")
	pid := first.say("upgrade 1m")
	second := r.connect()
	if got := second.say("pid") + " " + second.say("recall") + " " + second.say("elsewhere"); got != pid+" one 1" {
		t.Fatalf("the successor %s says %q", pid, got)
	}
	if got := first.say("upgrade 1m"); got != ErrBusy.Error() {
		t.Errorf("a replaced process upgraded: %s", got)
	}

	second.say("upgrade 1m")
	third := r.connect()
	third.await("elsewhere", "2")
	second.Close()
	third.await("elsewhere", "1")
	first.say("remember late")
	fmt.Fprintln(first, "bye")
	if _, err := io.ReadAll(first); err != nil {
		t.Fatalf("a successor holds the first process's client socket open: %v", err)
	}
	third.await("recall", "late")
	third.await("elsewhere", "0")
	if err := r.first.Wait(); err != nil {
		t.Errorf("the first process ended with %v", err)
	}
	third.await("sockets", sockets)
}

func TestFailedSuccessorLeavesTheOldOneServing(t *testing.T) {
	r := startToy(t, true)
	s := r.connect()
	pid := s.say("remember this")
	for _, c := range []struct{ behaviour, timeout, want string }{
		{"crash", "1m", "exited without a word"},
		{"refuse", "1m", "line 3: unknown key"},
		{"hang", "200ms", "not ready within 200ms"},
	} {
		r.install(c.behaviour)
		if got := s.say("upgrade " + c.timeout); !strings.Contains(got, c.want) {
			t.Errorf("%s: %s", c.behaviour, got)
		}
		if got := r.connect().say("pid"); got != pid {
			t.Errorf("%s: process %s answers, not %s", c.behaviour, got, pid)
		}
		r.awaitNotice("WATCHDOG=1")
	}
	r.install("new format")
	pid = s.say("upgrade 1m")
	if notice, _ := r.awaitNotice("MAINPID="); !strings.HasPrefix(notice, "MAINPID="+pid+"\n") {
		t.Errorf("the successor is %s, but systemd heard %q", pid, notice)
	}
	if got := r.connect().say("recall"); got != "nothing" {
		t.Errorf("a part of another version was imported: %s", got)
	}
}

func TestSystemdFollowsTheService(t *testing.T) {
	r := startToy(t, true)
	_, old := r.awaitNotice("READY=1")
	r.awaitNotice("WATCHDOG=1")
	s := r.connect()
	s.say("refuse-reload")
	r.awaitNotice("RELOADING=1\nMONOTONIC_USEC=")
	if notice, _ := r.awaitNotice("READY=1"); !strings.HasSuffix(notice, "refused: bad") {
		t.Errorf("after a refused reload: %q", notice)
	}

	successor := s.say("upgrade 1m")
	if _, sender := r.awaitNotice("MAINPID=" + successor); sender != old {
		t.Errorf("MAINPID came from %s, but systemd listens only to %s", sender, old)
	}
	s.say("stop")
	if _, sender := r.awaitNotice("WATCHDOG=1"); sender != successor {
		t.Errorf("the watchdog is fed by %s, not %s", sender, successor)
	}
	r.connect().say("stop")
	if notice, sender := r.awaitNotice("STOPPING=1"); sender != successor || !strings.Contains(notice, "EXTEND_TIMEOUT_USEC=75000000") {
		t.Errorf("%s sent %q", sender, notice)
	}
	pid, _ := strconv.Atoi(successor)
	if _, err := syscall.Wait4(pid, nil, syscall.WNOHANG, nil); err != nil {
		t.Errorf("the successor is not the supervisor's child: %v", err)
	}
}

func FuzzDecodeFrame(f *testing.F) {
	f.Add([]byte("P\x01\x00\x00\x00\x01\x00\x00\x00\x02nab"))
	f.Add([]byte("P\x00\x00\x00\x00\x01\xff\xff\xff\xff"))
	f.Add([]byte("P\x09\x00\x00\x00\x01\x3f\xff\xff\xffshort"))
	f.Fuzz(func(t *testing.T, data []byte) {
		r := bytes.NewReader(data)
		got, err := decodeFrame(r)
		if err == nil && got.name+string(got.data) != string(data[headerBytes:len(data)-r.Len()]) {
			t.Fatalf("decoded %+v", got)
		}
	})
}
