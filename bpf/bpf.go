// Package bpf holds what the loaders of warmpath's kernel programs share.
package bpf

import (
	"bytes"
	"errors"
	"fmt"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/VictoriaMetrics/metrics"
	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// A Reason says why a kernel feature is not in use. It is a metric label.
type Reason string

// The reasons for falling back.
const (
	Disabled     Reason = "disabled"
	NoCapability Reason = "no_capability"
	Unsupported  Reason = "unsupported_kernel"
	SelfTest     Reason = "self_test_failed"
)

// ErrNoCapability means that the process may not load the programs.
var ErrNoCapability = errors.New("the process lacks CAP_BPF and CAP_NET_ADMIN")

// ReasonFor classifies a failure to load or attach a program.
func ReasonFor(err error) Reason {
	if errors.Is(err, ErrNoCapability) {
		return NoCapability
	}
	return Unsupported
}

// Report publishes whether a feature is in use. An empty reason means that it is.
func Report(set *metrics.Set, feature string, reason Reason) {
	active := set.GetOrCreateGauge(fmt.Sprintf(`warmpath_fastpath_active{feature=%q}`, feature), nil)
	if reason == "" {
		active.Set(1)
		return
	}
	active.Set(0)
	set.GetOrCreateCounter(fmt.Sprintf(`warmpath_fastpath_fallback_total{feature=%q,reason=%q}`, feature, reason)).Inc()
}

// Capable reports whether the process holds the capabilities that the programs need.
func Capable() bool {
	var sets [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) != nil {
		return false
	}
	has := func(c int) bool { return sets[c/32].Effective&(1<<(c%32)) != 0 }
	return has(unix.CAP_SYS_ADMIN) || has(unix.CAP_BPF) && has(unix.CAP_NET_ADMIN)
}

// Load parses a compiled object, lets adjust size it, and loads the programs and maps that the
// `ebpf` field tags of objects name.
func Load(object []byte, objects any, adjust func(*ebpf.CollectionSpec) error) error {
	if !Capable() {
		return ErrNoCapability
	}
	spec, err := ebpf.LoadCollectionSpecFromReader(bytes.NewReader(object))
	if err != nil {
		return fmt.Errorf("parse BPF object: %w", err)
	}
	if err := adjust(spec); err != nil {
		return fmt.Errorf("size BPF object: %w", err)
	}
	err = spec.LoadAndAssign(objects, nil)
	if errors.Is(err, unix.EPERM) {
		// The library's text for EPERM blames RLIMIT_MEMLOCK, which no supported kernel applies.
		return fmt.Errorf("%w in the host's user namespace, or a sandbox forbids bpf(2)", ErrNoCapability)
	}
	if err != nil {
		return fmt.Errorf("load BPF object: %w", err)
	}
	return nil
}

// Share maps the values of an array into this process. They stay mapped while owner is reachable,
// so a late user of a closed owner touches memory that still exists. Whoever uses the values must
// keep owner alive meanwhile.
func Share[T, Owner any](array *ebpf.Map, owner *Owner) ([]T, error) {
	size := int(unsafe.Sizeof(*new(T)))
	if size != int(array.ValueSize()) || size%8 != 0 {
		return nil, fmt.Errorf("%v holds values of %d bytes, but %T has %d", array, array.ValueSize(), *new(T), size)
	}
	count := int(array.MaxEntries())
	memory, err := unix.Mmap(array.FD(), 0, size*count, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map %v into memory: %w", array, err)
	}
	runtime.AddCleanup(owner, func(memory []byte) { _ = unix.Munmap(memory) }, memory)
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(memory))), count), nil
}

// Control calls use with the socket's descriptor, which stays open meanwhile.
func Control(socket syscall.Conn, use func(fd int) error) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	var result error
	if err := raw.Control(func(fd uintptr) { result = use(int(fd)) }); err != nil {
		return err
	}
	return result
}
