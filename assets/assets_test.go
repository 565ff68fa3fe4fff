package assets_test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"

	"warmpath/assets"
	"warmpath/assets/demo"
)

func check(t testing.TB, errs ...error) {
	t.Helper()
	for _, err := range errs {
		if err != nil {
			t.Fatal(err)
		}
	}
}

func write(dir, name, content string) error {
	return os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644)
}

func sealed(t testing.TB, dir string) *assets.Asset {
	t.Helper()
	check(t, demo.Write(dir))
	asset, err := assets.At(dir).Seal(assets.Manifest{ID: "demo", Revision: "r1", Capabilities: assets.Capabilities{Chat: true}})
	check(t, err)
	return asset
}

func TestSealedFolderLoadsWithTheFingerprintOfItsBytes(t *testing.T) {
	dir := t.TempDir()
	seal := sealed(t, dir)
	var listing string
	for _, name := range slices.Sorted(maps.Keys(demo.Files())) {
		listing += fmt.Sprintf("%x  %s\n", sha256.Sum256(demo.Files()[name]), name)
	}
	want := fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(listing)))
	asset, err := assets.At(dir).Load(assets.Pin{Revision: "r1", Fingerprint: strings.ToUpper(want)})
	check(t, err)
	if asset.Fingerprint != want || !reflect.DeepEqual(asset, seal) || !slices.Equal(asset.Manifest.Models, []string{"demo"}) {
		t.Errorf("loaded %s with %+v, want %s", asset.Fingerprint, asset.Manifest, want)
	}
	if string(asset.TokenizerJSON) != string(demo.Files()["tokenizer.json"]) || asset.SpecialTokens["bos_token"] != "<|begin|>" {
		t.Error("the asset doesn't hold the folder's files")
	}
}

func TestSealingAgainKeepsOtherRequiredFiles(t *testing.T) {
	dir := t.TempDir()
	first := sealed(t, dir)
	first.Manifest.Files["LICENSE"] = ""
	check(t, write(dir, "LICENSE", "terms"))
	again, err := assets.At(dir).Seal(*first.Manifest)
	check(t, err)
	if got := again.Manifest.Files["LICENSE"]; got != fmt.Sprintf("%x", sha256.Sum256([]byte("terms"))) || again.Fingerprint != first.Fingerprint {
		t.Errorf("the sum is %q, or the fingerprint changed", got)
	}
}

func TestEveryFaultHasAStateAndAReason(t *testing.T) {
	outside := t.TempDir()
	check(t, demo.Write(outside))
	edit := func(old, replacement string) func(string) error {
		return func(dir string) error {
			content, err := os.ReadFile(filepath.Join(dir, assets.ManifestName))
			check(t, err)
			return write(dir, assets.ManifestName, strings.Replace(string(content), old, replacement, 1))
		}
	}
	require := func(name string) func(string) error {
		return edit(`"files": {`, fmt.Sprintf(`"files": {%q: %q,`, name, strings.Repeat("0", 64)))
	}
	replace := func(name string, create func(path string) error) func(string) error {
		return func(dir string) error {
			check(t, os.RemoveAll(filepath.Join(dir, name)))
			return create(filepath.Join(dir, name))
		}
	}
	link := func(target string) func(string) error {
		return func(path string) error { return os.Symlink(target, path) }
	}
	unsealed := func(name, content string) func(string) error {
		return func(dir string) error {
			check(t, os.Remove(filepath.Join(dir, assets.ManifestName)))
			return write(dir, name, content)
		}
	}
	nothing := func(string) error { return nil }
	f := func(state assets.State, reason string, pin assets.Pin, damage func(dir string) error) {
		t.Helper()
		dir := t.TempDir()
		sealed(t, dir)
		check(t, damage(dir))
		asset, err := assets.At(dir).Load(pin)
		if asset != nil || assets.StateOf(err) != state || !strings.Contains(fmt.Sprint(err), reason) {
			t.Errorf("got %s (%v), want %s (%s)", assets.StateOf(err), err, state, reason)
		}
	}
	var none assets.Pin
	f(assets.Missing, "no such file", none, os.RemoveAll)
	f(assets.Missing, "tokenizer.json", none, replace("tokenizer.json", nothing))
	f(assets.Missing, "chat_template.jinja", none, replace("chat_template.jinja", nothing))
	f(assets.Missing, "special_tokens_map.json", none, replace("special_tokens_map.json", link("nowhere")))
	f(assets.Missing, "vocab.json", none, require("vocab.json"))
	f(assets.Disabled, "disabled", none, edit(`"disabled": false`, `"disabled": true`))
	f(assets.Invalid, `the revision is "r1", not the configured "r2"`, assets.Pin{Revision: "r2"}, nothing)
	f(assets.Invalid, "the fingerprint is sha256:", assets.Pin{Fingerprint: strings.Repeat("a", 64)}, nothing)
	f(assets.Invalid, "chat_template.jinja has the SHA-256 sum", none, func(dir string) error { return write(dir, "chat_template.jinja", "x") })
	f(assets.Invalid, "chat_template.json would be used", none, func(dir string) error { return write(dir, "chat_template.json", "{}") })
	for _, name := range []string{"/etc/hostname", "../x", "a/../../x", "./x", "", "."} {
		f(assets.Invalid, "not a plain relative path", none, require(name))
	}
	f(assets.Invalid, "escapes", none, replace("tokenizer.json", link(filepath.Join(outside, "tokenizer.json"))))
	f(assets.Invalid, "escapes", none, replace("tokenizer.json", link("../"+filepath.Base(outside)+"/tokenizer.json")))
	f(assets.Invalid, "escapes", none, replace("additional_chat_templates", link(outside)))
	f(assets.Invalid, "escapes", none, replace(assets.ManifestName, link("../../blobs/x")))
	f(assets.Invalid, "too many levels", none, replace("tokenizer.json", link("tokenizer.json")))
	f(assets.Invalid, "not a regular file", none, replace("tokenizer.json", func(path string) error { return syscall.Mkfifo(path, 0o644) }))
	f(assets.Invalid, "not a regular file", none, replace("tokenizer.json", func(path string) error { return os.Mkdir(path, 0o755) }))
	f(assets.Invalid, "over the limit", none, func(dir string) error { return os.Truncate(filepath.Join(dir, "tokenizer.json"), 1<<30) })
	f(assets.Invalid, "version is 2", none, edit(`"version": 1`, `"version": 2, "new": true`))
	f(assets.Invalid, `unknown field "tool"`, none, edit(`"tools"`, `"tool"`))
	f(assets.Invalid, `"tools" appears twice`, none, edit(`"chat"`, `"tools": true, "chat"`))
	f(assets.Invalid, "outer spaces", none, edit(`"r1"`, `"r1 "`))
	f(assets.Invalid, "id is empty", none, edit(`"demo"`, `""`))
	f(assets.Invalid, "tokenizer.json: unexpected end", none, unsealed("tokenizer.json", `{"model":`))
	f(assets.Invalid, "tokenizer.json has no model", none, unsealed("tokenizer.json", `{}`))
	f(assets.Invalid, "tokenizer_config.json: chat_template is neither", none, unsealed("tokenizer_config.json", `{"chat_template":1}`))
	f(assets.Invalid, "not UTF-8", none, unsealed("chat_template.jinja", "\xff"))
}

func TestHuggingFaceSnapshotFollowsLinksIntoItsOwnBlobsOnly(t *testing.T) {
	cache := t.TempDir()
	repository := filepath.Join(cache, "models--org--name")
	snapshot := filepath.Join(repository, "snapshots", "abc123")
	check(t, os.MkdirAll(snapshot, 0o755), os.Mkdir(filepath.Join(repository, "blobs"), 0o755), demo.Write(filepath.Join(cache, ".other", "blobs")))
	for name, content := range demo.Files() {
		blob := fmt.Sprintf("blobs/%x", sha256.Sum256(content))
		check(t, write(repository, blob, string(content)), os.Symlink("../../"+blob, filepath.Join(snapshot, name)))
	}
	current := filepath.Join(t.TempDir(), "current")
	found, err := assets.Scan(cache)
	check(t, err, os.Symlink(snapshot, current))
	if len(found) != 1 {
		t.Fatalf("found %v", found)
	}
	for _, folder := range []assets.Folder{assets.At(snapshot), assets.At(snapshot + "/"), assets.At(current), found[0]} {
		if asset, err := folder.Load(assets.Pin{Revision: "abc123"}); err != nil || asset.ID != "org/name" {
			t.Errorf("%v: %v", folder, err)
		}
	}

	check(t, os.Symlink("../../.other/blobs/tokenizer.json", filepath.Join(repository, "blobs", "onward")))
	for _, target := range []string{"../../../.other/blobs/tokenizer.json", "../../blobs/onward", "../../blobs/../../.other/blobs/tokenizer.json"} {
		path := filepath.Join(snapshot, "tokenizer.json")
		check(t, os.Remove(path), os.Symlink(target, path))
		if _, err := assets.At(snapshot).Load(assets.Pin{}); !strings.Contains(fmt.Sprint(err), "escapes") {
			t.Errorf("%s: %v", target, err)
		}
	}
}

func TestScanFindsAssetsAndKeepsThemInTheRoot(t *testing.T) {
	root, outside := t.TempDir(), t.TempDir()
	check(t, demo.Write(outside), demo.Write(filepath.Join(root, "a")), demo.Write(filepath.Join(root, "org", "b")),
		os.Mkdir(filepath.Join(root, "empty"), 0o755), write(root, "notes", ""), os.Symlink("notes", filepath.Join(root, "file")),
		os.Symlink("a", filepath.Join(root, "inside")), os.Symlink(outside, filepath.Join(root, "outside")))
	found, err := assets.Scan(root)
	check(t, err)
	var got []string
	for _, folder := range found {
		_, err := folder.Load(assets.Pin{})
		got = append(got, fmt.Sprint(folder.Name(), " ", assets.StateOf(err)))
	}
	if want := []string{"a available", "inside available", "org/b available", "outside invalid"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestWhichTemplateAndSpecialTokensWin(t *testing.T) {
	f := func(want string, files ...string) {
		t.Helper()
		given := map[string][]byte{"tokenizer.json": []byte("\ufeff" + `{"model":{}}`)}
		for pair := range slices.Chunk(files, 2) {
			given[pair[0]] = []byte(pair[1])
		}
		asset, err := assets.Parse(given)
		check(t, err)
		if got := fmt.Sprintf("%s|%s|%v", asset.Template, asset.ToolTemplate, asset.SpecialTokens); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	const named = `{"chat_template":[{"name":"rag","template":"r"},{"name":"default","template":"d"},{"name":"tool_use","template":"t"}]}`
	f("||map[]")
	f("||map[]", "tokenizer_config.json", `{"chat_template":null,"pad_token":null,"add_bos_token":true}`)
	f("c||map[]", "tokenizer_config.json", `{"chat_template":"c"}`)
	f("d|t|map[]", "tokenizer_config.json", named)
	f("j||map[]", "tokenizer_config.json", named, "chat_template.jinja", "j", "chat_template.json", `{"chat_template":"p"}`)
	f("c||map[]", "tokenizer_config.json", "\xff\xfe"+strings.Join(strings.Split(`{"chat_template":"c"}`, ""), "\x00")+"\x00")
	f("\ufeffj||map[]", "chat_template.jinja", "\ufeffj") // as transformers reads it
	f("j|u|map[]", "chat_template.jinja", "j", "additional_chat_templates/tool_use.jinja", "u")
	f("||map[bos_token:B eos_token:E]", "tokenizer_config.json", `{"bos_token":{"content":"B"}}`, "special_tokens_map.json", `{"bos_token":"x","eos_token":"E"}`)
}

func FuzzManifest(f *testing.F) {
	seed, err := json.Marshal(sealed(f, f.TempDir()).Manifest)
	check(f, err)
	f.Add(seed)
	f.Add([]byte(`{"version":1,"files":{"../x":""},"files":null}`))
	f.Fuzz(func(t *testing.T, content []byte) {
		manifest, err := assets.ParseManifest(content)
		if err != nil {
			return
		}
		for name := range manifest.Files {
			if !filepath.IsLocal(name) {
				t.Errorf("accepted the file %q", name)
			}
		}
		written, err := json.Marshal(manifest)
		check(t, err)
		if again, err := assets.ParseManifest(written); err != nil || !reflect.DeepEqual(again, manifest) {
			t.Errorf("%s reads back as %+v, %v", written, again, err)
		}
	})
}

func FuzzTokenizerConfig(f *testing.F) {
	f.Add(demo.Files()["tokenizer_config.json"])
	f.Add([]byte(`{"added_tokens_decoder":{"7":{"content":"x"}},"chat_template":[{"name":"default","template":"d"}],"bos_token":{"content":"b"}}`))
	f.Fuzz(func(t *testing.T, config []byte) {
		_, err := assets.Parse(map[string][]byte{"tokenizer.json": []byte(`{"model":{}}`), "tokenizer_config.json": config})
		if err != nil && !strings.HasPrefix(err.Error(), "tokenizer_config.json: ") {
			t.Errorf("the error doesn't name the file: %v", err)
		}
	})
}

func TestManifestMistakesNameTheirCause(t *testing.T) {
	for content, want := range map[string]string{
		"":                      "line 1 is not valid JSON",
		"{\n\"version\": 1,\n}": "line 3 is not valid JSON",
		`{"version": "1"}`:      `want an object with "version": 1`,
		`[]`:                    `want an object with "version": 1`,
	} {
		if _, err := assets.ParseManifest([]byte(content)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", content, err, want)
		}
	}
}
