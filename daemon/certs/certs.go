// Package certs makes TLS configurations that follow their files, so that a renewed certificate needs no restart.
package certs

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"time"

	"warmpath/assets/textfile"
)

// checkInterval keeps a burst of handshakes from asking the disk each time.
const checkInterval = time.Second

const maxPEMMiB = 16

// watched is a value made from files. While they are broken, as between the two writes of a
// renewal, the last good value stays.
type watched[T any] struct {
	paths  []string
	load   func() (T, error)
	logger *slog.Logger

	mu      sync.Mutex
	value   T
	stamp   string
	checked time.Time
}

func watch[T any](logger *slog.Logger, load func() (T, error), paths ...string) (*watched[T], error) {
	w := &watched[T]{paths: paths, load: load, logger: logger, stamp: stampOf(paths), checked: time.Now()}
	var err error
	w.value, err = load()
	return w, err
}

func stampOf(paths []string) (stamp string) {
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil {
			stamp += fmt.Sprintln(info.ModTime().UnixNano(), info.Size(), info.Mode())
		}
	}
	return stamp
}

func (w *watched[T]) get() T {
	w.mu.Lock()
	defer w.mu.Unlock()
	if time.Since(w.checked) < checkInterval {
		return w.value
	}
	w.checked = time.Now()
	if stamp := stampOf(w.paths); stamp != w.stamp {
		w.stamp = stamp
		if value, err := w.load(); err != nil {
			w.logger.Warn("certificate not reloaded; keeping the previous one", "file", w.paths[0], "cause", err)
		} else {
			w.logger.Info("certificate reloaded", "file", w.paths[0])
			w.value = value
		}
	}
	return w.value
}

func watchPair(logger *slog.Logger, certFile, keyFile string) (*watched[*tls.Certificate], error) {
	if certFile == "" || keyFile == "" {
		return nil, errors.New("cert_file and key_file go together")
	}
	return watch(logger, func() (*tls.Certificate, error) { return loadPair(certFile, keyFile) }, certFile, keyFile)
}

func loadPair(certFile, keyFile string) (*tls.Certificate, error) {
	cert, certErr := textfile.ReadFile(certFile, maxPEMMiB)
	key, keyErr := textfile.ReadFile(keyFile, maxPEMMiB)
	if err := cmp.Or(certErr, keyErr); err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(cert, key)
	return &pair, err
}

// Server returns the configuration of an HTTP/1.1 listener.
func Server(logger *slog.Logger, certFile, keyFile string) (*tls.Config, error) {
	pair, err := watchPair(logger, certFile, keyFile)
	if err != nil {
		return nil, err
	}
	return &tls.Config{
		NextProtos:     []string{"http/1.1"},
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return pair.get(), nil },
	}, nil
}

// ClientOptions say how to trust an engine, and how to prove oneself to it.
type ClientOptions struct {
	// ServerName is the host name or address that the engine's certificate must bear.
	ServerName string
	// CAFile replaces the system's authorities.
	CAFile            string
	CertFile, KeyFile string
	SkipVerify        bool
}

// Client returns the configuration for connections to one engine.
func Client(logger *slog.Logger, opts ClientOptions) (*tls.Config, error) {
	config := &tls.Config{ServerName: opts.ServerName, NextProtos: []string{"http/1.1"}, InsecureSkipVerify: opts.SkipVerify}
	if opts.CertFile != "" || opts.KeyFile != "" {
		pair, err := watchPair(logger, opts.CertFile, opts.KeyFile)
		if err != nil {
			return nil, err
		}
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair.get(), nil }
	}
	if opts.CAFile == "" {
		return config, nil
	}
	if opts.SkipVerify {
		return nil, errors.New("insecure_skip_verify would ignore ca_file; keep one of the two")
	}
	roots, err := watch(logger, func() (*x509.CertPool, error) { return LoadRoots(opts.CAFile) }, opts.CAFile)
	if err != nil {
		return nil, err
	}
	// RootCAs can't change once in use, so the same check is made here against the current file.
	config.InsecureSkipVerify = true
	config.VerifyConnection = func(state tls.ConnectionState) error {
		if opts.ServerName == "" || len(state.PeerCertificates) == 0 {
			return errors.New("tls: no name or no certificate to verify")
		}
		verify := x509.VerifyOptions{DNSName: opts.ServerName, Roots: roots.get(), Intermediates: x509.NewCertPool()}
		for _, intermediate := range state.PeerCertificates[1:] {
			verify.Intermediates.AddCert(intermediate)
		}
		_, err := state.PeerCertificates[0].Verify(verify)
		return err
	}
	return config, nil
}

// LoadRoots reads the authorities in a PEM file.
func LoadRoots(path string) (*x509.CertPool, error) {
	content, err := textfile.ReadFile(path, maxPEMMiB)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(content) {
		return nil, fmt.Errorf("%s holds no PEM certificate", path)
	}
	return roots, nil
}
