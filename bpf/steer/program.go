package steer

import (
	_ "embed"
	"errors"
	"fmt"
	"net"
	"runtime"
	"sync/atomic"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"warmpath/bpf"
)

//go:embed steer.bpf.o
var object []byte

// load mirrors `struct load` in steer.bpf.c.
type load struct {
	open     atomic.Int64  // written by Opened and Closed
	streams  atomic.Int64  // written by AddStreams
	reserved atomic.Int64  // raised and expired by the program, lowered by Settled
	steered  atomic.Uint64 // written by the program
	migrated atomic.Uint64 // written by the program
	_        [3]uint64
}

// program is the steering program, loaded for a fixed number of workers.
type program struct {
	objects struct {
		Steer     *ebpf.Program `ebpf:"steer"`
		Listeners *ebpf.Map     `ebpf:"listeners"`
		Loads     *ebpf.Map     `ebpf:"loads"`
	}
	loads []load // shared with the kernel for as long as the program value is reachable
}

func loadProgram(workers int) (*program, error) {
	p := new(program)
	err := bpf.Load(object, &p.objects, func(spec *ebpf.CollectionSpec) error {
		spec.Maps["listeners"].MaxEntries = uint32(workers)
		spec.Maps["loads"].MaxEntries = uint32(workers)
		return spec.Variables["worker_count"].Set(uint32(workers))
	})
	if err != nil {
		return nil, err
	}
	if p.loads, err = bpf.Share[load](p.objects.Loads, p); err != nil {
		return nil, errors.Join(err, p.close())
	}
	return p, nil
}

// attach makes the program choose among listeners, in place of any program that their group had.
func (p *program) attach(listeners []net.Listener) error {
	for worker, listener := range listeners {
		err := control(listener, func(fd int) error { return p.objects.Listeners.Put(uint32(worker), uint64(fd)) })
		if err != nil {
			return fmt.Errorf("add listener to the socket map: %w", err)
		}
	}
	attach := func(fd int) error {
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ATTACH_REUSEPORT_EBPF, p.objects.Steer.FD())
	}
	err := control(listeners[0], attach)
	if errors.Is(err, unix.EINVAL) && len(listeners) == 1 {
		// A listener that began exclusive has no group to attach to until another joins it. What
		// reaches the visitor meanwhile migrates when it closes.
		var visitor net.Listener
		if visitor, err = join(listeners[0]); err == nil {
			err = errors.Join(control(listeners[0], attach), visitor.Close())
		}
	}
	if err != nil {
		return fmt.Errorf("attach the steering program: %w", err)
	}
	return nil
}

// detach removes whatever program the listener's group has.
func detach(listener net.Listener) {
	// This fails only when there is no program, or no such kernel feature.
	_ = control(listener, func(fd int) error {
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DETACH_REUSEPORT_BPF, 0)
	})
}

func (p *program) settled(worker int) {
	l := &p.loads[worker]
	// The connection's reservation may have expired already.
	for n := l.reserved.Load(); n > 0 && !l.reserved.CompareAndSwap(n, n-1); {
		n = l.reserved.Load()
	}
	runtime.KeepAlive(p)
}

func (p *program) addConnections(worker, n int) {
	p.loads[worker].open.Add(int64(n))
	runtime.KeepAlive(p)
}

func (p *program) addStreams(worker, n int) {
	p.loads[worker].streams.Add(int64(n))
	runtime.KeepAlive(p)
}

func (p *program) totals() (steered, migrated uint64) {
	for i := range p.loads {
		steered += p.loads[i].steered.Load()
		migrated += p.loads[i].migrated.Load()
	}
	runtime.KeepAlive(p)
	return steered, migrated
}

// close releases this process's handles. An attached program lives on with its group.
func (p *program) close() error {
	return errors.Join(p.objects.Steer.Close(), p.objects.Listeners.Close(), p.objects.Loads.Close())
}
