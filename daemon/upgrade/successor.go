package upgrade

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

func (p *Process) inherit(socket string) error {
	fd, err := strconv.Atoi(socket)
	if err != nil || fd < 3 {
		return fmt.Errorf("%s=%q is no descriptor; only an upgrade sets that variable", socketVariable, socket)
	}
	if p.predecessor, err = unixConn(fd); err != nil {
		return fmt.Errorf("%s: %w", socketVariable, err)
	}
	closeStrays()
	hello, err := readFrame(p.predecessor)
	if err != nil {
		return err
	}
	if hello.kind != kindHello || hello.version != protocolVersion {
		return fmt.Errorf("it hands over in format %d, and this version in format %d; restart the service instead", hello.version, protocolVersion)
	}
	return p.receive(kindEnd)
}

// closeStrays closes what the predecessor had open without close-on-exec, as netpoll's sockets and
// pollers are. A client's socket held here would not close when the predecessor ends its response.
func closeStrays() {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); fd > 2 && err == nil && flags&unix.FD_CLOEXEC == 0 {
			unix.Close(fd)
		}
	}
}

// Inherited reports whether this process is a successor.
func (p *Process) Inherited() bool { return p.predecessor != nil }

// Files gives the caller the predecessor's files of that name. There are none after a cold start.
func (p *Process) Files(name string) []*os.File {
	files := p.files[name]
	delete(p.files, name)
	return files
}

// LentAddress is where the first socket listens whose name has the prefix, or nil. Call it before Files.
func (p *Process) LentAddress(prefix string) net.Addr {
	for name, files := range p.files {
		if !strings.HasPrefix(name, prefix) {
			continue
		}
		if listener, err := net.FileListener(files[0]); err == nil {
			defer listener.Close()
			return listener.Addr()
		}
	}
	return nil
}

// InheritedValue returns the predecessor's export of a Shared, or nil if it gave none of that version.
// Call it before Attach.
func (p *Process) InheritedValue(name string, version uint32) []byte {
	if f := p.received[name]; f.version == version {
		return f.data
	}
	return nil
}

// Attach names what this process will hand over, and imports the same from the predecessor.
// Call it as late as possible: the predecessor is still learning.
func (p *Process) Attach(service Service) error {
	p.service = service
	if service.Limits != nil {
		p.ledger.limits = service.Limits
	}
	if !p.Inherited() {
		return nil
	}
	return p.ask(kindEnd, frame{kind: kindWant})
}

// Ready makes this process the service. The caller must start accepting when it returns nil, and not before.
func (p *Process) Ready() error {
	if p.Inherited() {
		if err := p.ask(kindCommit, placesFrame(kindGrant, nil), frame{kind: kindReady}); err != nil {
			return err
		}
		for name := range p.files {
			closeFiles(p.Files(name)) // unclaimed listeners would queue connections for ever
		}
		p.succeeded.Inc() // here, since the predecessor is no longer scraped
		p.following.Go(p.follow)
	}
	p.ready.Store(true)
	p.notifier.ready(p.Inherited())
	return nil
}

// ask sends the question, and handles frames until one of the kind last.
func (p *Process) ask(last byte, question ...frame) error {
	err := writeFrames(p.predecessor, question)
	if err == nil {
		err = p.receive(last)
	}
	if err != nil {
		return fmt.Errorf("the running process broke off the upgrade: %w", err)
	}
	return nil
}

// follow takes the predecessor's reports until it exits.
func (p *Process) follow() {
	stopTicks := everyTick(func() {
		if p.ledger.tickPredecessor() {
			p.opts.Logger.Warn("the previous process is silent; its requests no longer count against max_requests")
		}
	})
	_ = p.receive(0)
	stopTicks()
	p.ledger.predecessorGone()
	p.predecessor.Close()
	p.elsewhere.Store(nil)
	p.opts.Logger.Info("the previous process has finished")
}

// receive handles frames until one of the kind last.
func (p *Process) receive(last byte) error {
	for {
		f, err := readFrame(p.predecessor)
		if err != nil {
			return err
		}
		switch f.kind {
		case last:
			return nil
		case kindFile:
			p.files[f.name] = append(p.files[f.name], f.file)
		case kindPart:
			if err := p.importPart(f); err != nil {
				p.opts.Logger.Warn("part of the previous process's memory was not taken over", "part", f.name, "cause", err)
			}
		case kindInflight:
			var counts map[string]int
			if json.Unmarshal(f.data, &counts) == nil {
				p.elsewhere.Store(&counts)
				p.ledger.estimate(counts)
			}
		case kindShared:
			p.received.merge(f, p.service.Shared, p.opts.Logger)
		case kindClaim:
			if claim := f.places(); claim != nil {
				p.answer(append(p.sent.changed(p.service.Shared), placesFrame(kindGrant, p.ledger.grant(claim)))...)
			}
		case kindSync:
			p.answer(f)
		}
	}
}

// answer ignores a failure: the predecessor has exited, and its last reports are still to be read.
func (p *Process) answer(frames ...frame) { _ = writeFrames(p.predecessor, frames) }

func (p *Process) importPart(f frame) error {
	i := slices.IndexFunc(p.service.Parts, func(part Part) bool { return part.Name == f.name && part.Version == f.version })
	if i < 0 {
		return fmt.Errorf("this version does not read its format %d", f.version)
	}
	return p.service.Parts[i].Import(f.data)
}
