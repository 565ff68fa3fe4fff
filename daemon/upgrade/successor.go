package upgrade

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strconv"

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

// Attach names what this process will hand over, and imports the same from the predecessor.
// Call it as late as possible: the predecessor is still learning.
func (p *Process) Attach(service Service) error {
	p.service = service
	if !p.Inherited() {
		return nil
	}
	return p.ask(kindWant, kindEnd)
}

// Ready makes this process the service. The caller must start accepting when it returns nil, and not before.
func (p *Process) Ready() error {
	if p.Inherited() {
		if err := p.ask(kindReady, kindCommit); err != nil {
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

func (p *Process) ask(question, last byte) error {
	err := writeFrame(p.predecessor, frame{kind: question})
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
	_ = p.receive(0)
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
			}
		}
	}
}

func (p *Process) importPart(f frame) error {
	i := slices.IndexFunc(p.service.Parts, func(part Part) bool { return part.Name == f.name && part.Version == f.version })
	if i < 0 {
		return fmt.Errorf("this version does not read its format %d", f.version)
	}
	return p.service.Parts[i].Import(f.data)
}
