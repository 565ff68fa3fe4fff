package config

import (
	"cmp"
	"crypto/x509"
	"encoding/pem"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"warmpath/l7/openai"
	"warmpath/scheduler"
	"warmpath/tokenpool"
)

const docs = "../../docs/"

func readDoc(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

// documentedKeys maps each key in the reference's tables to its cell of defaults.
func documentedKeys(t *testing.T) map[string]string {
	keys, inTable := map[string]string{}, false
	for line := range strings.Lines(readDoc(t, docs+"configuration.md")) {
		cells := strings.Split(line, "|")
		if inTable = strings.HasPrefix(line, "| Key | Default |") || inTable && len(cells) > 3; inTable {
			for _, key := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(cells[1], -1) {
				keys[key[1]] = strings.TrimSpace(cells[2])
			}
		}
	}
	return keys
}

func TestReferenceHasExactlyTheKeys(t *testing.T) {
	documented := documentedKeys(t)
	schema := append(schemaKeys(reflect.TypeFor[Config](), ""), "aliases.NAME", "picker.objectives.NAME")
	for key := range documented {
		if !slices.Contains(schema, key) {
			t.Errorf("%s is documented, but is no key", key)
		}
	}
	// The reference says once that these have the keys of others.
	same := strings.NewReplacer("endpoint_defaults.", "endpoints[].", "api_key.file", "api_key", "api_key.credential", "api_key",
		"token.file", "token", "token.credential", "token")
	for _, key := range schema {
		section := slices.ContainsFunc(schema, func(other string) bool { return strings.HasPrefix(other, key+".") || strings.HasPrefix(other, key+"[") })
		if !section && !hasKey(documented, same.Replace(same.Replace(key))) {
			t.Errorf("%s is missing from docs/configuration.md", key)
		}
	}
	for _, route := range openai.RouteNames() {
		if !strings.Contains(readDoc(t, docs+"configuration.md"), "`"+route+"`") {
			t.Errorf("the route %s is missing from docs/configuration.md", route)
		}
	}
}

// effective is what the parts get, with the defaults that they export filled in.
func effective(c *Config) []any {
	c.Queue.LowPriorityShare = cmp.Or(c.Queue.LowPriorityShare, 1)
	settings, limits := c.RouterSettings().WithDefaults(), c.EdgeLimits().WithDefaults()
	c.Timeouts, c.Retries, c.Learning, c.Limits = Timeouts{}, Retries{}, Learning{}, Limits{}
	c.Scheduler.MaxCacheWait = cmp.Or(c.Scheduler.MaxCacheWait, scheduler.DefaultMaxCacheWait)
	c.Scheduler.MaxHold = cmp.Or(c.Scheduler.MaxHold, scheduler.DefaultMaxHold)
	c.Queue.Size, c.Queue.Timeout = cmp.Or(c.Queue.Size, scheduler.DefaultQueueSize), cmp.Or(c.Queue.Timeout, scheduler.DefaultQueueTimeout)
	c.Tokenizer.Budget = cmp.Or(c.Tokenizer.Budget, tokenpool.DefaultBudget)
	c.Tokenizer.Accelerate = new(!c.TokenPoolConfig().LibraryOnly)
	c.Tokenizer.QueueBytes = cmp.Or(c.Tokenizer.QueueBytes, tokenpool.DefaultQueueBytes)
	c.Probes.IdleMetricsInterval = 0 // It follows a metrics_interval that is written, even as the default.
	return []any{c, settings, limits}
}

func TestDocumentedDefaultsAreTheRealOnes(t *testing.T) {
	unexported := regexp.MustCompile(`\[|NAME|^discovery|^picker|^breaker|^tokenizer\.(nice|cache_bytes|remote_calls)`)
	dir := t.TempDir()
	want, checked := effective(mustLoad(t, dir, "# defaults")), 0
	for key, cell := range documentedKeys(t) {
		if !strings.HasPrefix(cell, "`") || unexported.MatchString(key) {
			continue
		}
		checked++
		text := strings.Replace(key, ".", ":\n  ", 1) + ": " + strings.Trim(cell, "`")
		if !reflect.DeepEqual(effective(mustLoad(t, dir, text)), want) {
			t.Errorf("the default of %s is not %s", key, cell)
		}
	}
	if checked < 30 {
		t.Errorf("only %d defaults were found", checked)
	}
}

// exampleFolder holds the secrets and certificates that the examples name.
func exampleFolder(t *testing.T) string {
	dir := t.TempDir()
	server := httptest.NewTLSServer(nil)
	server.Close()
	key, err := x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey)
	if err := cmp.Or(err, os.Mkdir(dir+"/tls", 0o700), os.Mkdir(dir+"/keys", 0o700)); err != nil {
		t.Fatal(err)
	}
	cert := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	for name, content := range map[string]string{
		"tls/server.crt": cert, "tls/engines-ca.crt": cert, "tls/server.key": string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})),
		"admin-token": "a", "peers-token": "e", "keys/product": "b", "keys/research": "c", "keys/batch": "f", "keys/engines": "d",
	} {
		write(t, dir, name, content)
	}
	return dir
}

func TestExamplesLoad(t *testing.T) {
	dir := exampleFolder(t)
	examples, _ := filepath.Glob(docs + "examples/*.yaml")
	if len(examples) == 0 {
		t.Fatal("no examples")
	}
	for _, path := range examples {
		if c, err := loadIn(t, dir, readDoc(t, path)); err != nil || len(c.Endpoints) == 0 && c.Discovery.Empty() {
			t.Errorf("%s: %v", path, err)
		}
		if !strings.Contains(readDoc(t, docs+"configuration.md"), "examples/"+filepath.Base(path)) {
			t.Errorf("the reference doesn't link to %s", path)
		}
	}
}
