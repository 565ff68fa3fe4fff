//go:build ops

package packaging

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
)

func TestMain(m *testing.M) { daemontest.Main(m) }

func run(t *testing.T, environment []string, args ...string) string {
	t.Helper()
	command := exec.Command(args[0], args[1:]...)
	command.Env = append(os.Environ(), environment...)
	output, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%q: %v\n%s", args, err, output)
	}
	return string(output)
}

func install(t *testing.T, prefix string) string {
	run(t, []string{"PREFIX=" + prefix, "DESTDIR=", "SYSCONFDIR="}, "sh", "install.sh", daemontest.Build(t))
	return prefix
}

func TestUnitIsCleanAndConfined(t *testing.T) {
	unit := install(t, t.TempDir()) + "/lib/systemd/system/warmpath.service"
	if complaints := run(t, nil, "systemd-analyze", "verify", "--recursive-errors=no", unit); complaints != "" {
		t.Errorf("verify says:\n%s", complaints)
	}
	report := run(t, nil, "systemd-analyze", "security", "--offline=true", "--threshold=30", unit)
	t.Log(regexp.MustCompile(`Overall exposure.*`).FindString(report))
}

func TestShippedConfigurationAndItsExamplesAreValid(t *testing.T) {
	prefix := install(t, t.TempDir())
	config := prefix + "/etc/warmpath/warmpath.yaml"
	check := func() { run(t, nil, prefix+"/bin/warmpath", "check", "--no-probe", "--config", config) }
	check()

	shipped, _ := os.ReadFile(config)
	edited := regexp.MustCompile(`(?m)^#([a-z]|  [ a-z-]*(:|- ))`).ReplaceAllString(string(shipped), "$1")
	edited = strings.NewReplacer("/etc/warmpath", prefix, "/srv/models/my-model", prefix, "/var/log/warmpath", prefix).Replace(edited)
	for path, content := range map[string]string{
		config: edited, prefix + "/admin-token": "a-token-of-some-length", prefix + "/peers-token": "another-token-of-some-length", prefix + "/engine-key": "key",
	} {
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	check()
	install(t, prefix)
	if kept, _ := os.ReadFile(config); string(kept) != edited || !strings.Contains(edited, "\n    register:") {
		t.Errorf("after a second installation the configuration is:\n%s", kept)
	}
}

func TestDebianPackage(t *testing.T) {
	out := t.TempDir()
	deb := strings.TrimSpace(run(t, nil, "sh", "deb.sh", daemontest.Build(t), "v1.2.0-3-gabc", out))
	control := run(t, nil, "dpkg-deb", "--field", deb)
	if !strings.Contains(control, "Version: 1.2.0+3+gabc\n") || !strings.Contains(control, "libc6 (>=") {
		t.Errorf("control:\n%s", control)
	}
	run(t, nil, "dpkg-deb", "--raw-extract", deb, out+"/root")
	for path, want := range map[string]string{
		"DEBIAN/conffiles":                                  "/etc/warmpath/warmpath.yaml",
		"etc/warmpath/warmpath.yaml":                        "endpoints:",
		"usr/lib/systemd/system/warmpath.service":           "ExecStart=/usr/bin/warmpath serve --config /etc/warmpath/warmpath.yaml",
		"usr/lib/sysusers.d/warmpath.conf":                  "u warmpath",
		"usr/share/bash-completion/completions/warmpath":    "complete",
		"usr/share/doc/warmpath/operations.md":              "drain",
		"usr/share/warmpath/monitoring/alerts.yaml":         "groups:",
		"usr/share/fish/vendor_completions.d/warmpath.fish": "complete",
	} {
		if content, err := os.ReadFile(filepath.Join(out, "root", path)); !strings.Contains(string(content), want) {
			t.Errorf("%s lacks %q (%v)", path, want, err)
		}
	}
	run(t, nil, out+"/root/usr/bin/warmpath", "version")
}

func TestCompletions(t *testing.T) {
	prefix := install(t, t.TempDir())
	b := daemontest.Start(t, daemontest.Options{Endpoints: []string{engine.StartFor(t, engine.Options{}).URL}})
	environment := []string{"PATH=" + prefix + "/bin:" + os.Getenv("PATH"), "WARMPATH_ADMIN=" + b.AdminURL, "HOME=" + t.TempDir(), "GORACE=atexit_sleep_ms=0", "SHARE=" + prefix + "/share"}
	// Each prints what the shell would offer for the line in $LINE. zsh completes only at a terminal,
	// so there the script's offers are caught on their way to it.
	shells := map[string]string{
		"bash": `. $SHARE/bash-completion/completions/warmpath; read -ra COMP_WORDS <<<"$LINE"; [[ $LINE == *' ' ]] && COMP_WORDS+=('')
			COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _warmpath warmpath "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; printf '%s\n' "${COMPREPLY[@]}"`,
		"fish": `source $SHARE/fish/vendor_completions.d/warmpath.fish; complete -C "$LINE"`,
		"zsh": `compadd() { print -l -- $@ }; _describe() { print -l -- ${${(P)2}%%:*} }
			fpath=($SHARE/zsh/site-functions); autoload _warmpath; words=("${(@s: :)LINE}"); CURRENT=$#words; _warmpath`,
	}
	for shell, script := range shells {
		for line, want := range map[string]string{
			"warmpath dr":                 "drain",
			"warmpath drain --w":          "--wait",
			"warmpath drain ":             "127.0.0.1",
			"warmpath serve --fast-path ": "auto",
			"warmpath assets ":            "seal",
		} {
			if offers := run(t, append(environment, "LINE="+line), shell, "-c", script); !slices.Contains(strings.Fields(offers), want) {
				t.Errorf("%s completes %q with %q, not %s", shell, line, offers, want)
			}
		}
	}
}
