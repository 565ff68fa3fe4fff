package transport

import (
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"errors"
	"log/slog"
	"strings"

	"warmpath/daemon/certs"
)

// Credentials are how peers know each other. With neither tokens nor files, anyone is one.
type Credentials struct {
	// Tokens are all accepted, and the first is sent.
	Tokens []string
	// With these, each side must show a certificate that an authority in CAFile has signed.
	CertFile, KeyFile, CAFile string
}

// Check reads the files.
func (c Credentials) Check() error {
	_, err := c.serverTLS()
	return err
}

// The files are read for each handshake, so a renewed certificate needs no reload.
func (c Credentials) serverTLS() (*tls.Config, error) {
	if c.CertFile == "" || c.KeyFile == "" || c.CAFile == "" {
		return nil, errors.New("mutual TLS needs cert_file, key_file and ca_file")
	}
	config, err := certs.Server(slog.New(slog.DiscardHandler), c.CertFile, c.KeyFile)
	if err != nil {
		return nil, err
	}
	config.NextProtos, config.ClientAuth, config.SessionTicketsDisabled = []string{"h2"}, tls.RequireAndVerifyClientCert, true
	config.ClientCAs, err = certs.LoadRoots(c.CAFile)
	return config, err
}

func (c Credentials) clientTLS(host string) (*tls.Config, error) {
	config, err := certs.Client(slog.New(slog.DiscardHandler), certs.ClientOptions{ServerName: host, CAFile: c.CAFile, CertFile: c.CertFile, KeyFile: c.KeyFile})
	if err == nil {
		config.NextProtos = []string{"h2"}
	}
	return config, err
}

func (c Credentials) accepts(authorization []string) bool {
	if len(c.Tokens) == 0 {
		return true
	}
	if len(authorization) != 1 {
		return false
	}
	given, matches := sha256.Sum256([]byte(strings.TrimPrefix(authorization[0], "Bearer "))), 0
	for _, token := range c.Tokens {
		want := sha256.Sum256([]byte(token))
		matches |= subtle.ConstantTimeCompare(given[:], want[:])
	}
	return matches == 1
}
