//go:build soak

package soak

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"warmpath/daemon/admin/api"
	"warmpath/guards/polltest"
)

// fault does its harm and undoes it. It fails if the harm did not happen.
type fault struct {
	name  string
	cause func(*rand.Rand) error
}

// faults harms one engine at a time and, independently, the daemon. A new process would hide
// what the old one leaked, so upgrades stop after the first third of the run.
func (r *run) faults(end time.Time) {
	var lanes sync.WaitGroup
	lanes.Go(func() {
		r.lane(1, end, []fault{
			{"engine killed and restarted", r.killEngine},
			{"engine stopped by SIGSTOP", r.stopEngine},
			{"engine frozen with good probes", r.misbehave(3*stallTimeout, `{"hang":true}`)},
			{"engine silent mid-stream", r.misbehave(3*stallTimeout, `{"stall":true,"after_tokens":3}`)},
			{"engine cutting, resetting and refusing", r.misbehave(3*time.Second,
				`{"cut":true,"after_tokens":3,"count":4}`, `{"reset":true,"count":4}`, `{"status":503}`)},
		})
	})
	lanes.Go(func() {
		rest := []fault{
			{"configuration reloaded", r.reload},
			{"broken configuration refused", r.reloadBroken},
			{"tokenizer replaced", r.replaceTokenizer},
			{"descriptors exhausted", r.exhaustDescriptors},
		}
		r.lane(2, end.Add(-*duration*2/3), append(slices.Clone(rest), fault{"binary upgraded", r.upgrade}))
		r.lane(3, end, rest)
	})
	lanes.Wait()
}

// lane goes through its faults in shuffled rounds. The first round is always finished.
func (r *run) lane(stream uint64, end time.Time, faults []fault) {
	random := rand.New(rand.NewPCG(r.seed, stream))
	for round := 0; ; round++ {
		for _, i := range random.Perm(len(faults)) {
			if r.t.Failed() || round > 0 && time.Now().After(end) {
				return
			}
			time.Sleep(between(random, 500*time.Millisecond, 3*time.Second))
			if err := faults[i].cause(random); err != nil {
				r.t.Errorf("%s: %v", faults[i].name, err)
			}
			r.tally.note(faults[i].name)
		}
	}
}

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(random.Int64N(int64(most-least)))
}

func (r *run) killEngine(random *rand.Rand) error {
	e := r.engines[random.IntN(engines)]
	err := e.kill()
	time.Sleep(between(random, 0, 3*time.Second))
	return errors.Join(err, e.start())
}

func (r *run) stopEngine(random *rand.Rand) error {
	process := r.engines[random.IntN(engines)].command.Process
	err := process.Signal(syscall.SIGSTOP)
	time.Sleep(between(random, time.Second, 4*stallTimeout))
	return errors.Join(err, process.Signal(syscall.SIGCONT))
}

func (r *run) misbehave(length time.Duration, faults ...string) func(*rand.Rand) error {
	return func(random *rand.Rand) (err error) {
		e := r.engines[random.IntN(engines)]
		for _, f := range faults {
			err = errors.Join(err, e.control(http.MethodPost, f))
		}
		time.Sleep(length)
		return errors.Join(err, e.control(http.MethodDelete, ""))
	}
}

func (r *run) reload(*rand.Rand) error {
	r.generation++
	return r.Reload(r.config())
}

func (r *run) reloadBroken(*rand.Rand) error {
	defer r.WriteConfig(r.config())
	if r.Reload(r.config()+"rules: [{pool: nowhere") == nil {
		return errors.New("it was accepted")
	}
	return nil
}

// replaceTokenizer first breaks the asset, and then writes one with the same ids and another fingerprint.
func (r *run) replaceTokenizer(random *rand.Rand) error {
	path := filepath.Join(r.tokenizer, "tokenizer.json")
	good, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	fingerprint := func() string {
		for _, t := range r.Status().Tokenizers {
			if t.Model == "demo" {
				return t.Fingerprint
			}
		}
		return ""
	}
	before := fingerprint()
	err = errors.Join(os.WriteFile(path, good[:random.IntN(len(good)/2)], 0o600), r.Reload(r.config()))
	time.Sleep(300 * time.Millisecond)
	err = errors.Join(err, os.WriteFile(path, append(good, '\n'), 0o600), r.Reload(r.config()))
	return errors.Join(err, await("the new tokenizer", func() bool { now := fingerprint(); return now != "" && now != before }))
}

// exhaustDescriptors lowers the daemon's limit below what it has open, while more clients knock
// and a reload is asked for.
func (r *run) exhaustDescriptors(random *rand.Rand) error {
	pid, failed := r.PID(), r.Metric("warmpath_accept_errors_total")
	var usual unix.Rlimit
	if err := unix.Prlimit(pid, unix.RLIMIT_NOFILE, nil, &usual); err != nil {
		return err
	}
	if err := unix.Prlimit(pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(descriptors(pid)), Max: usual.Max}, nil); err != nil {
		return err
	}
	var crowd []net.Conn
	for range 100 {
		if conn, err := net.Dial("tcp", r.Addr); err == nil {
			crowd = append(crowd, conn)
		}
	}
	time.Sleep(between(random, 500*time.Millisecond, time.Second))
	r.Signal(syscall.SIGHUP)
	time.Sleep(500 * time.Millisecond)
	err := unix.Prlimit(pid, unix.RLIMIT_NOFILE, &usual, nil)
	for _, conn := range crowd {
		conn.Close()
	}
	if r.Metric("warmpath_accept_errors_total") == failed {
		err = errors.Join(err, errors.New("no accept failed"))
	}
	return err
}

func (r *run) upgrade(*rand.Rand) error {
	var upgraded api.Upgraded
	if err := r.Admin.Call(r.t.Context(), http.MethodPost, "/api/upgrade", nil, &upgraded); err != nil {
		return err
	}
	r.Client.CloseIdleConnections()
	if pid := r.Status().PID; pid != upgraded.PID || pid == upgraded.PreviousPID {
		return fmt.Errorf("process %d serves after %+v", pid, upgraded)
	}
	return nil
}

// await is for goroutines other than the test's own, which may not end it.
func await(what string, condition func() bool) error {
	if !polltest.Within(polltest.Patience, condition) {
		return errors.New("gave up waiting for " + what)
	}
	return nil
}
