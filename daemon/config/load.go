package config

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"time"

	"warmpath/assets/textfile"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/peers"
)

// Source is where a configuration comes from. Loading it again is a reload.
type Source struct {
	// File may be empty.
	File   string
	Flags  Flags
	Getenv func(string) string
}

// Flags override the file. A zero value leaves the file's alone.
type Flags struct {
	Listen, AdminListen, Policy, FastPath string
	Workers                               int
	KernelRelay                           *bool
	// PickerListen turns the endpoint picker on.
	PickerListen string
	// PeersAdvertise lets balancers that share a file, as a Deployment's pods do, each give their own address.
	PeersAdvertise string
	// Endpoints replace the file's list.
	Endpoints []string
	// Tokenizers maps models to folders.
	Tokenizers map[string]string
}

// DefaultListen is where clients connect unless configured.
const DefaultListen = "127.0.0.1:8080"

func defaults() *Config {
	return &Config{
		Listen:        DefaultListen,
		Workers:       min(runtime.NumCPU(), 8),
		FastPath:      "auto",
		Policy:        "prefix",
		ShutdownGrace: 5 * time.Minute,
		Admin:         Admin{Listen: api.DefaultAddress},
		Log:           Log{Level: "info", Format: "text"},
		Peers:         Peers{Budget: peers.DefaultBudget},
		Probes: Probes{
			Interval: time.Second, Timeout: 5 * time.Second, Failures: 3,
			ModelsInterval: 5 * time.Second, MetricsInterval: 500 * time.Millisecond, IdleMetricsInterval: 2 * time.Second,
		},
	}
}

// Load reads and checks the configuration, and the secrets and certificates that it names.
// Mistakes in it come back together, as an *Error.
func (s Source) Load() (*Config, error) {
	var text []byte
	if s.File != "" {
		var err error
		text, err = textfile.ReadFile(s.File, maxFileMiB)
		if err != nil {
			return nil, fmt.Errorf("read the configuration: %w", err)
		}
	}
	r := &report{file: s.File, lines: map[string]int{}}
	c := decode(text, r)
	// Values that didn't decode would only raise false alarms further on.
	if err := r.err(); err != nil {
		return nil, err
	}
	s.Flags.apply(c, r)
	v := validator{r, s.Getenv}
	if v.getenv == nil {
		v.getenv = func(string) string { return "" }
	}
	v.validate(c)
	if err := r.err(); err != nil {
		return nil, err
	}
	c.warnings, c.blank = r.warnings, len(bytes.TrimSpace(text)) == 0
	return c, nil
}

func decode(text []byte, r *report) *Config {
	c := defaults()
	root := parseYAML(text, r)
	if root == nil {
		return c
	}
	d := decoder{report: r, dir: filepath.Dir(r.file)}
	d.decode(root, reflect.ValueOf(c).Elem(), "", "")
	return c
}

func (f Flags) apply(c *Config, r *report) {
	override(r, "listen", &c.Listen, f.Listen)
	override(r, "admin.listen", &c.Admin.Listen, f.AdminListen)
	override(r, "picker.listen", &c.Picker.Listen, f.PickerListen)
	override(r, "peers.advertise", &c.Peers.Advertise, f.PeersAdvertise)
	override(r, "policy", &c.Policy, f.Policy)
	override(r, "fast_path", &c.FastPath, f.FastPath)
	override(r, "workers", &c.Workers, f.Workers)
	if f.KernelRelay != nil {
		c.KernelRelay = *f.KernelRelay
	}
	if len(f.Endpoints) > 0 {
		r.forget("endpoints")
		c.Endpoints = nil
		for _, url := range f.Endpoints {
			c.Endpoints = append(c.Endpoints, Endpoint{URL: url})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(f.Tokenizers)) {
		if c.Models == nil {
			c.Models = map[string]Model{}
		}
		model := c.Models[name]
		model.Tokenizer, model.Asset = Path(f.Tokenizers[name]), ""
		c.Models[name] = model
	}
}

func override[T comparable](r *report, key string, value *T, flag T) {
	if flag != *new(T) {
		*value = flag
		r.forget(key)
	}
}

// CheckReload says why a daemon that runs with c can't take next, or returns nil.
func (c *Config) CheckReload(next *Config) error {
	// A failed `generate > file` leaves this, and the defaults would drop every key and token.
	if next.blank && !c.blank {
		return errors.New("the configuration file is now empty; to mean all the defaults, leave a # comment in it")
	}
	var keys []string
	for key, same := range map[string]bool{
		"listen":                 c.Listen == next.Listen,
		"tls":                    (c.TLS == nil) == (next.TLS == nil),
		"workers":                c.Workers == next.Workers,
		"fast_path":              c.FastPath == next.FastPath,
		"kernel_relay":           c.KernelRelay == next.KernelRelay,
		"admin.listen":           c.Admin.Listen == next.Admin.Listen,
		"admin.tls":              (c.Admin.TLS == nil) == (next.Admin.TLS == nil),
		"picker.listen":          c.Picker.Listen == next.Picker.Listen,
		"picker.health_listen":   c.Picker.HealthListen == next.Picker.HealthListen,
		"picker.plaintext":       c.Picker.Plaintext == next.Picker.Plaintext,
		"peers.listen":           c.Peers.Listen == next.Peers.Listen,
		"peers.advertise":        c.Peers.Advertise == next.Peers.Advertise,
		"peers.budget":           c.Peers.Budget == next.Peers.Budget,
		"peers.tls":              (c.Peers.TLS == nil) == (next.Peers.TLS == nil),
		"discovery.etcd.prefix":  c.sameElections(next),
		"log.format":             c.Log.Format == next.Log.Format,
		"tokenizer.threads":      c.Tokenizer.Threads == next.Tokenizer.Threads,
		"tokenizer.cpus":         slices.Equal(c.Tokenizer.CPUs, next.Tokenizer.CPUs),
		"tokenizer.nice":         c.Tokenizer.Nice == next.Tokenizer.Nice,
		"tokenizer.cache_bytes":  c.Tokenizer.CacheBytes == next.Tokenizer.CacheBytes,
		"tokenizer.remote_calls": c.Tokenizer.RemoteCalls == next.Tokenizer.RemoteCalls,
	} {
		if !same {
			keys = append(keys, key)
		}
	}
	if len(keys) == 0 {
		return nil
	}
	slices.Sort(keys)
	return fmt.Errorf("%s can't change by a reload; run 'warmpath upgrade', or restart", strings.Join(keys, ", "))
}
