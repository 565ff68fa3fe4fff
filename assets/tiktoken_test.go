package assets_test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"warmpath/assets"
	"warmpath/assets/demo"
)

const kimiConfig = `{"tokenizer_class":"TikTokenTokenizer"}`

// ranks returns a tiktoken.model of every byte and then the tokens.
func ranks(tokens ...string) (model string) {
	for rank := range 256 + len(tokens) {
		token := []byte{byte(rank)}
		if rank >= 256 {
			token = []byte(tokens[rank-256])
		}
		model += fmt.Sprintln(base64.StdEncoding.EncodeToString(token), rank)
	}
	return model
}

func TestTiktokenFolderIsFoundSealedAndChecked(t *testing.T) {
	dir := t.TempDir()
	check(t, write(dir, "tiktoken.model", ranks("bc", "ab", "abc", "xyz")), write(dir, "tokenizer_config.json", kimiConfig))
	found, err := assets.Scan(dir)
	if err != nil || len(found) != 1 {
		t.Fatalf("found %v (%v)", found, err)
	}
	_, err = found[0].Seal(assets.Manifest{})
	check(t, err)
	asset, err := found[0].Load(assets.Pin{})
	check(t, err)
	var converted struct{ Model struct{ Merges [][2]string } }
	check(t, json.Unmarshal(asset.TokenizerJSON, &converted))
	if want := [][2]string{{"b", "c"}, {"a", "b"}, {"a", "bc"}}; !reflect.DeepEqual(converted.Model.Merges, want) {
		t.Errorf("the merges are %v, want %v", converted.Model.Merges, want)
	}

	stamp := found[0].Stamp()
	check(t, write(dir, "tiktoken.model", ranks("bc")))
	if _, err := found[0].Load(assets.Pin{}); err == nil || !strings.Contains(err.Error(), "tiktoken.model has the SHA-256") || found[0].Stamp() == stamp {
		t.Errorf("a changed file gives %v, or the same stamp", err)
	}
}

func TestTiktokenFileBesideATokenizerJSONChangesNothing(t *testing.T) {
	dir := t.TempDir()
	before := sealed(t, dir)
	check(t, write(dir, "tiktoken.model", ranks()))
	after, err := assets.At(dir).Load(assets.Pin{Fingerprint: before.Fingerprint})
	check(t, err)
	if string(after.TokenizerJSON) != string(demo.Files()["tokenizer.json"]) {
		t.Error("tokenizer.json isn't used")
	}
	check(t, os.Remove(filepath.Join(dir, "tokenizer.json")))
	if _, err := assets.At(dir).Load(assets.Pin{}); err == nil || !strings.Contains(err.Error(), "tiktoken.model would be used") {
		t.Errorf("an unsealed file was used in its place: %v", err)
	}
}

func TestBadTiktokenFilesAreRefused(t *testing.T) {
	f := func(model, config, want string) {
		t.Helper()
		_, err := assets.Parse(map[string][]byte{"tiktoken.model": []byte(model), "tokenizer_config.json": []byte(config)})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	f(ranks(), `{"tokenizer_class":"Other"}`, "only understood as Kimi's")
	f("version https://git-lfs.github.com/spec/v1\n", kimiConfig, "line 1 is not a token")
	f(ranks()+"YWI= 300\n", kimiConfig, "line 257 is not a token in base64 and the rank 256")
	f(ranks("a"), kimiConfig, "line 257 repeats")
	f(ranks(strings.Repeat("a", 513)), kimiConfig, "over the limit")
	f("", kimiConfig, "has no token")
}

func TestFormatIsRecognisedByTheModelsConfig(t *testing.T) {
	for config, want := range map[string]assets.Format{
		`{"architectures":["DeepseekV32ForCausalLM"]}`:                            assets.DeepSeekV32,
		`{"architectures":["DeepseekV4ForConditionalGeneration"]}`:                assets.DeepSeekV4,
		`{"model_type":"gpt_oss"}`:                                                assets.Harmony,
		`{"architectures":["DeepseekV3ForCausalLM"],"model_type":"deepseek_v32"}`: "",
		`{"architectures":[]}`:                                                    "",
		`{broken`:                                                                 "",
	} {
		asset, err := assets.Parse(map[string][]byte{"tokenizer.json": []byte(`{"model":{}}`), "config.json": []byte(config)})
		check(t, err)
		if asset.Format != want {
			t.Errorf("%s gives %q, want %q", config, asset.Format, want)
		}
	}
}
