package admin

import (
	"crypto/sha256"
	"crypto/subtle"
	"mime"
	"net"
	"net/http"
	"net/netip"
	"strings"

	"warmpath/daemon/admin/api"
)

// IsLoopback reports whether a host, with or without a port, can only mean this machine.
func IsLoopback(host string) bool {
	if bare, _, err := net.SplitHostPort(host); err == nil {
		host = bare
	}
	address, err := netip.ParseAddr(strings.TrimSuffix(strings.TrimPrefix(host, "["), "]"))
	return err == nil && address.IsLoopback() || strings.EqualFold(strings.TrimSuffix(host, "."), "localhost")
}

// Tokens are the admin listener's secrets. One that is empty admits nobody.
type Tokens struct {
	Required bool
	// Full may do anything, and Read may use the GET routes.
	Full, Read string
}

// guard refuses what a web page could have sent, and whatever lacks the token if one is required.
func guard(r *http.Request, tokens Tokens) *api.Error {
	reading := r.Method == http.MethodGet || r.Method == http.MethodHead
	// These tell nothing worth a token, and other balancers' health checks can't be told what to send.
	if reading && (r.URL.Path == "/healthz" || r.URL.Path == "/readyz") {
		return nil
	}
	// A page can point its own name at 127.0.0.1 and so become same-origin, but it can't hide
	// that name from Host, nor learn the token.
	if !tokens.Required && !IsLoopback(r.Host) {
		return Errorf(http.StatusForbidden, "host_not_allowed", "without admin.token, the Host must be localhost or a loopback address")
	}
	// The status page holds no data, and asks for the token itself.
	if reading && r.URL.Path == "/" {
		return nil
	}
	if fromAnotherPage(r, reading) {
		return Errorf(http.StatusForbidden, "origin_not_allowed", "web pages may not use the admin API")
	}
	switch {
	case !tokens.Required || bears(r, tokens.Full) || reading && bears(r, tokens.Read):
	case bears(r, tokens.Read):
		return Errorf(http.StatusForbidden, "read_only_token", "admin.read_token may only use the GET routes")
	case tokens.Full == "":
		return Errorf(http.StatusUnauthorized, "invalid_admin_token", "the admin token has been revoked; put a new one in its file and send SIGHUP")
	default:
		return Errorf(http.StatusUnauthorized, "invalid_admin_token", "send the admin token as \"Authorization: Bearer TOKEN\"")
	}
	// Forms can't send JSON, and scripts can't without a preflight, which is never granted.
	if kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); r.ContentLength != 0 && kind != "application/json" {
		return Errorf(http.StatusUnsupportedMediaType, "json_required", "send the body with \"Content-Type: application/json\"")
	}
	return nil
}

// fromAnotherPage lets only the status page through, and that only to read.
func fromAnotherPage(r *http.Request, reading bool) bool {
	origin, site := r.Header.Get("Origin"), r.Header.Get("Sec-Fetch-Site")
	if !reading {
		return len(r.Header["Origin"]) > 0 || site != ""
	}
	ownOrigin := origin == "" || origin == "http://"+r.Host || origin == "https://"+r.Host
	return !ownOrigin || site != "" && site != "same-origin" && site != "none"
}

func bears(r *http.Request, token string) bool {
	scheme, offered, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	// Digests have one length, so the comparison doesn't give away the token's.
	got, want := sha256.Sum256([]byte(strings.TrimSpace(offered))), sha256.Sum256([]byte(token))
	return subtle.ConstantTimeCompare(got[:], want[:]) == 1 && token != "" && strings.EqualFold(scheme, "Bearer")
}
