package daemontest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"testing"
	"time"
)

// Identity is a self-signed certificate for 127.0.0.1, good for servers and clients.
type Identity struct {
	Cert, Key string // PEM
	Pair      tls.Certificate
	Roots     *x509.CertPool
}

// NewIdentity makes one that is valid for an hour.
func NewIdentity(t testing.TB) Identity {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		t.Fatal(err)
	}
	template := &x509.Certificate{IPAddresses: []net.IP{{127, 0, 0, 1}}, NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true}
	cert, _ := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	keyDER, _ := x509.MarshalPKCS8PrivateKey(key)
	id := Identity{
		Cert:  string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})),
		Key:   string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})),
		Roots: x509.NewCertPool(),
	}
	id.Roots.AppendCertsFromPEM([]byte(id.Cert))
	if id.Pair, err = tls.X509KeyPair([]byte(id.Cert), []byte(id.Key)); err != nil {
		t.Fatal(err)
	}
	return id
}
