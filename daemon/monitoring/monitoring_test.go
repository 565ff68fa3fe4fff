//go:build ops

package monitoring

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"

	"warmpath/assets/demo"
	"warmpath/benchmarks/cachetest"
	"warmpath/benchmarks/engine"
	"warmpath/benchmarks/load"
	"warmpath/daemon/daemontest"
	"warmpath/daemon/discovery/etcdtest"
	"warmpath/guards/polltest"
)

// patience is long, because rates and alerts need several scrapes.
const patience = 2 * time.Minute

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

func get(address string) string {
	response, err := (&http.Client{Timeout: patience}).Get(address)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return string(body)
}

// database is the URL of a real VictoriaMetrics that scrapes one balancer with the shipped configuration.
type database string

func startDatabase(t *testing.T, b *daemontest.Daemon) database {
	dir := t.TempDir()
	config := strings.NewReplacer("127.0.0.1:9190", strings.TrimPrefix(b.AdminURL, "http://"), "10s", "1s").Replace(read(t, "scrape.yaml"))
	if err := os.WriteFile(filepath.Join(dir, "scrape.yaml"), []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.84:0")
	if err != nil {
		t.Fatal(err)
	}
	listener.Close()
	server := exec.Command("victoria-metrics", "-httpListenAddr="+listener.Addr().String(), "-storageDataPath="+dir+"/data",
		"-promscrape.config="+dir+"/scrape.yaml", "-promscrape.config.strictParse", "-search.latencyOffset=1s", "-search.disableCache", "-loggerLevel=ERROR")
	server.Stderr, server.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := server.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = server.Process.Kill()
		_ = server.Wait()
	})
	return database("http://" + listener.Addr().String())
}

// returnsData also gives the answer, for the message of a failure.
func (db database) returnsData(query string) (bool, string) {
	text := get(string(db) + "/api/v1/query?query=" + url.QueryEscape(query))
	var answer struct{ Data struct{ Result []any } }
	return json.Unmarshal([]byte(text), &answer) == nil && len(answer.Data.Result) > 0, text
}

func (db database) await(t *testing.T, want bool, queries ...string) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for _, query := range queries {
		var got bool
		var answer string
		if !polltest.Within(time.Until(deadline), func() bool {
			got, answer = db.returnsData(query)
			if got != want {
				get(string(db) + "/internal/force_flush")
			}
			return got == want
		}) {
			t.Errorf("%s\ngives %s", query, answer)
		}
	}
}

func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Panels []struct {
			Type, Title string
			Targets     []struct{ Expr string }
		}
	}
	if err := json.Unmarshal([]byte(read(t, "dashboard.json")), &dashboard); err != nil {
		t.Fatal(err)
	}
	for _, panel := range dashboard.Panels {
		if len(panel.Targets) == 0 && panel.Type != "row" {
			t.Errorf("the panel %q has no query", panel.Title)
		}
		for _, target := range panel.Targets {
			queries = append(queries, strings.NewReplacer("$instance", ".*", "$__rate_interval", "1m").Replace(target.Expr))
		}
	}
	return append(queries, `warmpath_build_info{instance!=""}`)
}

func alertRules(t *testing.T) map[string]string {
	var file struct {
		Groups []struct {
			Rules []struct{ Alert, Expr string }
		}
	}
	if err := yaml.Unmarshal([]byte(read(t, "alerts.yaml")), &file); err != nil {
		t.Fatal(err)
	}
	rules := map[string]string{}
	for _, rule := range file.Groups[0].Rules {
		rules[rule.Alert] = rule.Expr
	}
	return rules
}

func TestAlertRulesLoad(t *testing.T) {
	if output, err := exec.Command("vmalert", "-dryRun", "-rule=alerts.yaml", "-rule.validateTemplates", "-rule.validateExpressions").CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, output)
	}
}

func TestQueriesAgainstVictoriaMetrics(t *testing.T) {
	tokenizer, list := t.TempDir(), filepath.Join(t.TempDir(), "engines")
	if err := demo.Write(tokenizer); err != nil {
		t.Fatal(err)
	}
	var engines []*engine.Server
	for range 3 {
		engines = append(engines, engine.StartFor(t, engine.Options{NoRecords: true, Unmounted: []string{"/tokenize"}}))
	}
	if err := os.WriteFile(list, []byte(engines[2].URL), 0o600); err != nil {
		t.Fatal(err)
	}
	config := fmt.Sprintf("probes: {}\nendpoints: ['%s', '%s']\ndiscovery: {files: [{path: '%s'}], etcd: {endpoints: ['%s']}}\nmodels: {demo: {tokenizer: '%s'}}\npeers: {listen: '127.0.0.1:0'}",
		engines[0].URL, engines[1].URL, list, etcdtest.Start(t).URL, tokenizer)
	config += "\nclients: {api_keys: [{file: keys, tenant: team}]}"
	b := daemontest.Start(t, daemontest.Options{Program: daemontest.Build(t), YAML: config, Files: map[string]string{"keys": "k"}, StateDir: t.TempDir()})
	daemontest.WaitLeader(t, b)
	db := startDatabase(t, b)
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan load.Report)
	go func() {
		done <- load.Run(ctx, load.Options{
			URL: b.URL, APIKey: "k", Model: "demo", Rate: 20, Duration: 3 * patience, Timeout: patience, MaxInflight: 16,
			Conversations: 6, Turns: 5, SystemBytes: 512, TurnBytes: 512, OutputTokens: 4, Stream: true,
		})
	}()
	defer func() { cancel(); <-done }()

	queries, rules := dashboardQueries(t), alertRules(t)
	t.Logf("%d dashboard queries, %d alerts", len(queries), len(rules))
	db.await(t, true, queries...)
	threshold := regexp.MustCompile(` [<>] [0-9.]+$`)
	for name, rule := range rules {
		db.await(t, true, threshold.ReplaceAllString(rule, ""))
		if firing, answer := db.returnsData(rule); firing && name != "WarmpathSlowFirstToken" { // that one depends on the machine
			t.Errorf("%s fires on a sound fleet: %s", name, answer)
		}
	}
	checkReference(t, get(b.AdminURL+"/metrics"))

	// Faults make their alerts fire.
	engines[0].Inject(engine.Fault{AfterTokens: 1, Cut: true, Count: 4})
	os.Remove(list)
	b.WriteConfig("polcy: prefix")
	b.Signal(syscall.SIGHUP)
	polltest.Eventually(t, "the refusal", func() bool { return b.Status().ReloadError != "" })
	b.Signal(syscall.SIGUSR2)
	db.await(t, true, rules["WarmpathStreamsFail"], rules["WarmpathDiscoveryFailing"], rules["WarmpathReloadRefused"], rules["WarmpathUpgradeFailed"])
	b.Run("drain", engines[0].URL)
	engines[1].Close()
	engines[2].Close()
	db.await(t, true, rules["WarmpathDrainForgotten"], rules["WarmpathEndpointDown"], rules["WarmpathNotReady"], rules["WarmpathModelHasNoEngine"], rules["WarmpathErrors"])

	if _, err := b.Admin.Remove(t.Context(), engines[1].URL); err != nil {
		t.Fatal(err)
	}
	db.await(t, false, fmt.Sprintf(`warmpath_endpoint_healthy{endpoint=%q}`, engines[1].URL))
	b.Kill()
	db.await(t, true, rules["WarmpathDown"])
}

func TestSmallCacheRaisesItsAlert(t *testing.T) {
	db := startDatabase(t, cachetest.StartShortOfCache(t, ""))
	db.await(t, true, alertRules(t)["WarmpathCacheTooSmall"])
}

// checkReference holds the manual to every metric that a working daemon shows.
func checkReference(t *testing.T, exposed string) {
	manual := read(t, "../../docs/operations.md")
	var missing []string
	for _, match := range regexp.MustCompile(`(?m)^warmpath_(\w+?)(_bucket|_sum|_count)?[ {]`).FindAllStringSubmatch(exposed, -1) {
		if name := match[1]; !strings.Contains(manual, "`"+name+"`") && !strings.Contains(manual, "`"+name+"{") && !slices.Contains(missing, name) {
			missing = append(missing, name)
		}
	}
	if len(missing) > 0 {
		t.Errorf("docs/operations.md lacks these metrics: %v", missing)
	}
}
