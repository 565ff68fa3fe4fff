// Package textfile reads text files as editors and shells save them: UTF-8, or whatever a byte order mark says.
package textfile

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ErrTooLarge is the error for input over the caller's limit.
var ErrTooLarge = errors.New("too large")

// Decode returns content as UTF-8 without its byte order mark. Content that has no mark is
// returned byte for byte, so that its parser can say where it is invalid.
func Decode(content []byte) []byte {
	// There is no error to report: broken UTF-16 becomes U+FFFD.
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	return text
}

// Read decodes all of r, which may hold up to limitMiB.
func Read(r io.Reader, limitMiB int64) ([]byte, error) {
	content, err := io.ReadAll(io.LimitReader(r, limitMiB<<20+1))
	if err != nil {
		return nil, err
	}
	if int64(len(content)) > limitMiB<<20 {
		return nil, fmt.Errorf("%w: the limit is %d MiB", ErrTooLarge, limitMiB)
	}
	return Decode(content), nil
}

// ReadFile is Read for the file at path. Every error names the file.
func ReadFile(path string, limitMiB int64) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := Read(file, limitMiB)
	if errors.Is(err, ErrTooLarge) {
		return nil, fmt.Errorf("%s is %w", path, err)
	}
	return text, err
}

// Lines splits text at each LF, CRLF and CR.
func Lines(text []byte) []string {
	return strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), "\n")
}
