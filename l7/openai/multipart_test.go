package openai

import (
	"strings"
	"testing"
)

const (
	formType = "multipart/form-data; boundary=B"
	form     = "--B\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a.wav\"\r\n\r\n\x00\xffRIFF\r\n" +
		"--B\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nalias\r\n" +
		"--B\r\nContent-Disposition: form-data; name=\"stream\"\r\n\r\ntrue\r\n--B--\r\n"
)

func TestForm(t *testing.T) {
	var r Request
	if err := r.DecodeForm([]byte(form), formType); err != nil || r.Model != "alias" || !r.Stream {
		t.Fatalf("model %q, stream %v, error %v", r.Model, r.Stream, err)
	}
	if got, err := RewriteForm([]byte(form), formType, "real"); err != nil || string(got) != strings.Replace(form, "alias", "real", 1) {
		t.Errorf("rewrote to %q, %v", got, err)
	}
	f := func(body, contentType, want string) {
		t.Helper()
		if err := r.DecodeForm([]byte(body), contentType); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	f(form, "application/json", "Content-Type")
	f(form[:len(form)-12], formType, "part 3")
	f(strings.Repeat("--B\r\n\r\nx\r\n", maxFormParts+1)+"--B--\r\n", formType, "more than")
}

func FuzzForm(f *testing.F) {
	f.Add([]byte(form))
	f.Add([]byte(form[:70]))
	f.Fuzz(func(t *testing.T, body []byte) {
		var r, again Request
		if r.DecodeForm(body, formType) != nil || r.Model == "" {
			return
		}
		edited, err := RewriteForm(body, formType, "real")
		if err != nil {
			t.Fatal(err)
		}
		// A part of a form with bare line feeds can hold what becomes a boundary under CRLF.
		if again.DecodeForm(edited, formType) == nil && again.upload == r.upload && again.Model != "real" {
			t.Fatalf("the model is %q after the rewrite", again.Model)
		}
	})
}
