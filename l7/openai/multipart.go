package openai

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/url"
	"strings"

	"github.com/zeebo/xxh3"
)

const (
	maxFormParts = 256
	// maxFormValue is as much of a text field as routing reads.
	maxFormValue = 64 << 10
)

// DecodeForm reads a form, multipart or URL-encoded. As in JSON, the last of a repeated field wins.
func (r *Request) DecodeForm(body []byte, contentType string) error {
	r.Reset()
	r.Form = true
	if isURLEncoded(contentType) {
		for field := range strings.SplitSeq(view(body), "&") {
			name, value := cutField(field)
			r.noteField(name, value)
		}
		return nil
	}
	files := xxh3.New()
	err := eachPart(body, contentType, func(part *multipart.Part) error {
		if part.FileName() != "" {
			_, err := io.Copy(files, part)
			return err
		}
		value, err := io.ReadAll(io.LimitReader(part, maxFormValue))
		r.noteField(part.FormName(), view(value))
		return err
	})
	r.upload = files.Sum64() | 1
	return err
}

func (r *Request) noteField(name, value string) {
	switch name {
	case "model":
		r.Model = value
	case "prompt":
		r.uploadPrompt = []byte(value)
	case "stream":
		r.Stream = truth(Quote(value))
	}
}

func isURLEncoded(contentType string) bool {
	kind, _, _ := strings.Cut(contentType, ";")
	return strings.EqualFold(strings.TrimSpace(kind), "application/x-www-form-urlencoded")
}

// cutField reads one field of a URL-encoded form. Like Python, it takes a bad escape as it is written.
func cutField(field string) (name, value string) {
	unescape := func(s string) string {
		plain, err := url.QueryUnescape(s)
		if err != nil {
			return s
		}
		return plain
	}
	name, value, _ = strings.Cut(field, "=")
	return unescape(name), unescape(value)
}

// RewriteForm returns a copy of a form with another model, under the same boundary if it has one.
func RewriteForm(body []byte, contentType, model string) ([]byte, error) {
	if isURLEncoded(contentType) {
		var out []byte
		for field := range strings.SplitSeq(view(body), "&") {
			if name, _ := cutField(field); name == "model" {
				field = "model=" + url.QueryEscape(model)
			}
			out = append(append(out, field...), '&')
		}
		return out[:len(out)-1], nil
	}
	var out bytes.Buffer
	out.Grow(len(body) + len(model))
	form := multipart.NewWriter(&out)
	_, params, _ := mime.ParseMediaType(contentType)
	if err := form.SetBoundary(params["boundary"]); err != nil {
		return nil, fmt.Errorf("the form's boundary is not valid: %w", err)
	}
	err := eachPart(body, contentType, func(part *multipart.Part) error {
		w, err := form.CreatePart(part.Header)
		if err != nil {
			return err
		}
		if part.FormName() == "model" && part.FileName() == "" {
			_, err = io.WriteString(w, model)
		} else {
			_, err = io.Copy(w, part)
		}
		return err
	})
	if err == nil {
		err = form.Close()
	}
	return out.Bytes(), err
}

func eachPart(body []byte, contentType string, f func(*multipart.Part) error) error {
	kind, params, err := mime.ParseMediaType(contentType)
	if err != nil || kind != "multipart/form-data" || params["boundary"] == "" {
		return errors.New("the Content-Type must be multipart/form-data with a boundary")
	}
	form := multipart.NewReader(bytes.NewReader(body), params["boundary"])
	for parts := range maxFormParts + 1 {
		part, err := form.NextRawPart()
		if err == io.EOF { // a wrapped EOF means that the form was cut short
			return nil
		}
		if err != nil || f(part) != nil {
			// The library's messages quote the body.
			return fmt.Errorf("part %d of the multipart body is malformed or cut short", parts+1)
		}
	}
	return fmt.Errorf("the multipart body has more than %d parts", maxFormParts)
}
