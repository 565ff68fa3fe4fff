package assets_test

import (
	"bytes"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"warmpath/assets"
)

// The folder was sealed by release c948fc8. Its tokenizer.json has a byte order mark and a CRLF,
// which the sums and the fingerprint must go on covering.
func TestReleasedManifest(t *testing.T) {
	const (
		released    = "testdata/c948fc8"
		fingerprint = "sha256:04d3520a046b78c7dba813d71ba5efb04a3308fd119bfab5574eae3c72d4a172"
	)
	asset, err := assets.At(released).Load(assets.Pin{Revision: "2025-05", Fingerprint: fingerprint})
	check(t, err)
	want := assets.Manifest{
		Version: 1, ID: "tiny", Revision: "2025-05", Models: []string{"org/tiny", "tiny-chat"},
		Capabilities: assets.Capabilities{Chat: true, Thinking: true},
		Files: map[string]string{
			"chat_template.jinja":   "a57dfe92c316afa0c18fa50b0fa798dd4e07355b0b46725bffc4d94b1ad4d8a7",
			"tokenizer.json":        "12d4c100e83230ada7c8c3def84f83654a5ac2bd64f631ab93cddd19d6d2258d",
			"tokenizer_config.json": "f1d0c0c633f3caa98b83bc04bdfa5279de6a7ac3cd739e0d6cfe2e6fd9fa65e2",
		},
	}
	if asset.Fingerprint != fingerprint || !reflect.DeepEqual(*asset.Manifest, want) {
		t.Errorf("read %s and %+v", asset.Fingerprint, asset.Manifest)
	}
	if asset.TokenizerJSON[0] != '{' || asset.Template != "{{ bos_token }}{{ messages[0].content }}" || asset.SpecialTokens["bos_token"] != "?" {
		t.Errorf("read %q, %q and %v", asset.TokenizerJSON, asset.Template, asset.SpecialTokens)
	}

	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS(released)), os.Remove(filepath.Join(dir, assets.ManifestName)))
	want.Files = nil
	_, sealErr := assets.At(dir).Seal(want)
	before, beforeErr := os.ReadFile(filepath.Join(released, "warmpath-asset.json"))
	after, afterErr := os.ReadFile(filepath.Join(dir, "warmpath-asset.json"))
	check(t, sealErr, beforeErr, afterErr)
	if !bytes.Equal(before, after) {
		t.Errorf("sealing it again wrote %s", after)
	}
}
