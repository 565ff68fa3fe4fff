// Package relay moves the events of a chunked stream from an engine's socket to a client's inside
// the kernel.
//
// An engine's socket is attached once, before it carries data, and is read as usual. Between two
// events the reader may lend the stream to the kernel, and wait until a segment arrives that the
// kernel leaves to it. It then reclaims the stream, and reads on as if the relayed events had never
// been sent.
package relay

import (
	"cmp"
	_ "embed"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/VictoriaMetrics/metrics"
	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"warmpath/bpf"
)

//go:embed relay.bpf.o
var object []byte

const defaultMaxSockets = 1 << 16

// UsageMarker occurs in every event that reports token usage. Generated text cannot contain it,
// because JSON escapes the quote there.
const UsageMarker = `_tokens"`

// Options configure a Relay. Zero values mean defaults.
type Options struct {
	// MaxSockets bounds the attached engine sockets, and likewise the clients'. Default 65,536.
	MaxSockets int
	// Marker is eight bytes, or empty. A segment that contains it always goes to the reader, and so
	// does one that may hold an error event, unless Marker is empty.
	Marker  string
	Logger  *slog.Logger
	Metrics *metrics.Set
}

// totals mirrors `struct totals` in relay.bpf.c.
type totals struct{ RelayedBytes, TrimmedBytes uint64 }

// A Relay is the loaded program with its maps. It is safe for concurrent use.
type Relay struct {
	objects struct {
		Relay       *ebpf.Program `ebpf:"relay"`
		Engines     *ebpf.Map     `ebpf:"engines"`
		Clients     *ebpf.Map     `ebpf:"clients"`
		SlotNumbers *ebpf.Map     `ebpf:"slot_numbers"`
		Slots       *ebpf.Map     `ebpf:"slots"`
		Totals      *ebpf.Map     `ebpf:"totals"`
		Doorbell    *ebpf.Map     `ebpf:"doorbell"`
	}
	waker *waker
	slots []slot // shared with the kernel for as long as the Relay is reachable

	broken atomic.Uint64 // written by Engine.Received

	mu       sync.Mutex
	free     []uint32 // numbers of slots given back, oldest first
	used     uint32   // slots ever handed out
	closing  bool
	counted  totals // the last reading, which outlives the maps
	selfTest totals // the self-test's share of it
}

// New loads the relay and proves it on this kernel, which takes about a quarter of a second. It
// logs the outcome and reports it in the metrics, also when it fails.
func New(opts Options) (*Relay, error) {
	log := cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	set := cmp.Or(opts.Metrics, metrics.NewSet())
	r, err := open(opts, nil)
	if err != nil {
		reason := bpf.ReasonFor(err)
		if errors.Is(err, errSelfTest) {
			reason = bpf.SelfTest
		}
		log.Warn("the kernel relay is unavailable", "reason", reason, "detail", err)
		ReportUnused(set, reason)
		return nil, err
	}
	log.Info("relaying streams in the kernel")
	bpf.Report(set, "relay", "")
	set.GetOrCreateGauge(relayedMetric, func() float64 { return float64(r.RelayedBytes()) })
	set.GetOrCreateGauge("warmpath_fastpath_trimmed_bytes_total", func() float64 { return float64(r.TrimmedBytes()) })
	set.GetOrCreateGauge("warmpath_fastpath_broken_total", func() float64 { return float64(r.broken.Load()) })
	return r, nil
}

const relayedMetric = "warmpath_fastpath_relayed_bytes_total"

// ReportUnused publishes the metrics of a process that has no relay.
func ReportUnused(set *metrics.Set, reason bpf.Reason) {
	bpf.Report(set, "relay", reason)
	set.GetOrCreateCounter(relayedMetric)
}

// open loads and tests the relay. Tests pass a damage function, to show that the self-test can fail.
func open(opts Options, damage func(*ebpf.ProgramSpec)) (*Relay, error) {
	sockets := cmp.Or(opts.MaxSockets, defaultMaxSockets)
	if sockets < selfTestSockets {
		return nil, fmt.Errorf("room for %d sockets: the relay needs %d or more", sockets, selfTestSockets)
	}
	var marker [8]byte
	if opts.Marker != "" && len(opts.Marker) != len(marker) {
		return nil, fmt.Errorf("marker %q is not %d bytes long", opts.Marker, len(marker))
	}
	copy(marker[:], opts.Marker)

	r := new(Relay)
	err := bpf.Load(object, &r.objects, func(spec *ebpf.CollectionSpec) error {
		for _, name := range []string{"engines", "clients", "slot_numbers", "slots"} {
			spec.Maps[name].MaxEntries = uint32(sockets)
		}
		spec.Maps["doorbell"].MaxEntries = doorbellBytes(sockets)
		if damage != nil {
			damage(spec.Programs["relay"])
		}
		return spec.Variables["marker"].Set(binary.BigEndian.Uint64(marker[:]))
	})
	if err != nil {
		return nil, err
	}
	if err := r.start(); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

func (r *Relay) start() (err error) {
	if r.slots, err = bpf.Share[slot](r.objects.Slots, r); err != nil {
		return err
	}
	if r.waker, err = startWaker(r.objects.Doorbell); err != nil {
		return err
	}
	err = link.RawAttachProgram(link.RawAttachProgramOptions{
		Target:  r.objects.Engines.FD(),
		Program: r.objects.Relay,
		Attach:  ebpf.AttachSkSKBStreamVerdict,
	})
	if err != nil {
		return fmt.Errorf("attach the relay program: %w", err)
	}
	if err := r.runSelfTest(); err != nil {
		return err
	}
	r.selfTest = r.totals()
	return nil
}

// RelayedBytes returns how many bytes the kernel has sent on to clients.
func (r *Relay) RelayedBytes() uint64 { return r.totals().RelayedBytes }

// TrimmedBytes returns how many bytes of overlapping retransmissions the program has removed.
func (r *Relay) TrimmedBytes() uint64 { return r.totals().TrimmedBytes }

func (r *Relay) totals() totals {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.count()
	return totals{r.counted.RelayedBytes - r.selfTest.RelayedBytes, r.counted.TrimmedBytes - r.selfTest.TrimmedBytes}
}

// count refreshes r.counted, unless the maps are closed. The caller holds r.mu.
func (r *Relay) count() {
	var perCPU []totals
	if r.objects.Totals.Lookup(uint32(0), &perCPU) != nil {
		return
	}
	r.counted = totals{}
	for _, t := range perCPU {
		r.counted.RelayedBytes += t.RelayedBytes
		r.counted.TrimmedBytes += t.TrimmedBytes
	}
}

// Attached returns how many engine sockets are attached.
func (r *Relay) Attached() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.attached()
}

func (r *Relay) attached() int { return int(r.used) - len(r.free) }

func (r *Relay) takeSlot() (number uint32, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.closing:
		return 0, errors.New("the relay is closed")
	case len(r.free) > 0:
		number, r.free = r.free[0], r.free[1:]
	case int(r.used) < len(r.slots):
		number = r.used
		r.used++
	default:
		return 0, fmt.Errorf("all %d of the relay's sockets are in use", len(r.slots))
	}
	return number, nil
}

func (r *Relay) giveBackSlot(number uint32) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.free = append(r.free, number)
	return r.unloadIfDone()
}

// Close refuses new sockets, and unloads the relay once the attached ones are closed. It does not
// do so earlier, because a live socket that leaves its map never delivers another byte.
func (r *Relay) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closing = true
	return r.unloadIfDone()
}

func (r *Relay) unloadIfDone() error {
	if !r.closing || r.attached() > 0 {
		return nil
	}
	r.count()
	var err error
	if r.waker != nil {
		err = r.waker.stop()
	}
	o := &r.objects
	return errors.Join(err, o.Relay.Close(), o.Engines.Close(), o.Clients.Close(),
		o.SlotNumbers.Close(), o.Slots.Close(), o.Totals.Close(), o.Doorbell.Close())
}
