package upgrade

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// ErrBusy refuses an upgrade while the process is starting, upgrading or already replaced.
var ErrBusy = errors.New("this process is starting, upgrading or already replaced")

// Upgrade starts a successor and lends it the files, which stay the caller's. On success it returns
// the successor's process id; the caller stops accepting, finishes its requests and calls Close.
// On failure the successor is dead, and the caller serves on.
func (p *Process) Upgrade(ctx context.Context, files map[string][]*os.File) (pid int, err error) {
	if !p.ready.Load() || !p.upgrading.TryLock() {
		return 0, ErrBusy
	}
	defer p.upgrading.Unlock()
	if p.retire != nil {
		return 0, ErrBusy
	}
	p.notifier.send("STATUS=Serving, and starting a successor")
	defer func() {
		if err != nil {
			p.failed.Inc()
			p.notifier.send("STATUS=Serving; the last upgrade failed: " + firstLine(err)) // the package's postinst reads this
		}
	}()

	child, conn, err := p.spawn()
	if err != nil {
		return 0, fmt.Errorf("start %s: %w", p.opts.Command[0], err)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, p.opts.Timeout, fmt.Errorf("it was not ready within %s", p.opts.Timeout))
	defer cancel()
	disarm := context.AfterFunc(ctx, func() { conn.Close() })
	s := &successor{conn: conn, sent: exports{}, synced: make(chan struct{}, 1)}
	err = p.handOver(s, files)
	if !disarm() {
		err = context.Cause(ctx)
	}
	if err == nil {
		err = p.commit(s, child.Process.Pid)
	}
	if err != nil {
		conn.Close()
		_ = child.Process.Kill()
		_ = child.Wait()
		return 0, fmt.Errorf("the new process failed, and the old one serves on: %w", err)
	}
	go func() { _ = child.Wait() }()
	return child.Process.Pid, nil
}

func (p *Process) spawn() (*exec.Cmd, *net.UnixConn, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	theirs := os.NewFile(uintptr(pair[1]), "upgrade")
	defer theirs.Close()
	conn, err := unixConn(pair[0])
	if err != nil {
		return nil, nil, err
	}
	child := exec.Command(p.opts.Command[0], p.opts.Command[1:]...)
	child.Stdout, child.Stderr, child.ExtraFiles = os.Stdout, os.Stderr, []*os.File{theirs}
	child.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "WATCHDOG_PID=") })
	child.Env = append(child.Env, socketVariable+"=3")
	if supervised() && os.Getpid() != 1 {
		// A child of systemd, not of this process, or systemd would miss its death while this one lingers.
		child.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_PARENT}
	}
	if err := child.Start(); err != nil {
		conn.Close()
		return nil, nil, err
	}
	return child, conn, nil
}

// handOver returns nil once the successor is ready.
func (p *Process) handOver(s *successor, files map[string][]*os.File) error {
	conn := s.conn
	frames := []frame{{kind: kindHello, version: protocolVersion}}
	for name, group := range files {
		for _, file := range group {
			frames = append(frames, frame{kind: kindFile, name: name, file: file})
		}
	}
	for _, value := range p.service.Shared {
		frames = append(frames, value.export())
	}
	// After a failed write the read still comes: the successor may have said why it left.
	sendErr := send(conn, frames)
	for {
		if sendErr != nil {
			_ = conn.CloseWrite()
		}
		f, err := readFrame(conn)
		switch {
		case errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET):
			return errors.New("it exited without a word; see the service's log")
		case err != nil:
			return err
		case f.kind == kindFailed:
			return errors.New(string(f.data))
		case f.kind == kindGrant:
			s.answers = f.version == placesVersion
		case f.kind == kindReady:
			return sendErr
		case f.kind == kindWant:
			frames = []frame{p.inflight()}
			for _, part := range p.service.Parts {
				frames = part.appendTo(frames)
			}
			sendErr = cmp.Or(sendErr, send(conn, frames))
		}
	}
}

func send(conn *net.UnixConn, frames []frame) error {
	return writeFrames(conn, append(frames, frame{kind: kindEnd}))
}

// commit tells the successor first. Were systemd told first and the successor then found dead,
// this process would have no right left to take the service back.
func (p *Process) commit(s *successor, pid int) error {
	// Each change to a shared value is either in these frames, or finds the successor in its Sync.
	p.syncing.Lock()
	defer p.syncing.Unlock()
	frames := append(s.sent.changed(p.service.Shared), p.inflight())
	frames = append(frames, p.claims(s)...)
	if err := s.write(append(frames, frame{kind: kindCommit})...); err != nil {
		p.ledger.accept(nil)
		return err
	}
	s.received = maps.Clone(s.sent)
	p.successor, p.retire = s, p.startRetiring(s)
	p.notifier.handOver(pid)
	return nil
}

func (part Part) appendTo(frames []frame) []frame {
	data := part.Export()
	if data == nil {
		return frames
	}
	return append(frames, frame{kind: kindPart, name: part.Name, version: part.Version, data: data})
}
