package openai

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"

	"github.com/zeebo/xxh3"
)

const (
	maxFormParts = 256
	// maxFormValue is as much of a text field as routing reads.
	maxFormValue = 64 << 10
)

// DecodeForm reads a multipart/form-data body. As in JSON, the last of a repeated field wins.
func (r *Request) DecodeForm(body []byte, contentType string) error {
	r.Reset()
	files := xxh3.New()
	err := eachPart(body, contentType, func(part *multipart.Part) error {
		if part.FileName() != "" {
			_, err := io.Copy(files, part)
			return err
		}
		value, err := io.ReadAll(io.LimitReader(part, maxFormValue))
		switch part.FormName() {
		case "model":
			r.Model = string(value)
		case "prompt":
			r.uploadPrompt = value
		case "stream":
			r.Stream = truth(Quote(string(value)))
		}
		return err
	})
	r.upload = files.Sum64() | 1
	return err
}

// RewriteForm returns a copy of a multipart body with another model, under the same boundary.
func RewriteForm(body []byte, contentType, model string) ([]byte, error) {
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
