package config

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"unicode/utf16"
)

// maxFileBytes bounds the configuration file and each file of secrets.
const maxFileBytes = 4 << 20

// Secret says where keys are kept: one a line, with blank lines and # comments allowed.
type Secret struct {
	File Path `yaml:"file"`
	// Credential is a name from the unit's LoadCredential=.
	Credential string `yaml:"credential"`

	// values is behind a pointer so that printing a Config shows no key.
	values *[]string
}

func (*Secret) setShorthand(string) error {
	return errors.New("secrets don't go in the configuration; write {file: PATH} or {credential: NAME}")
}

// Value is the secret, or "" if s is nil.
func (s *Secret) Value() string {
	if s == nil || s.values == nil {
		return ""
	}
	return (*s.values)[0]
}

// read loads the keys, of which there may be several only if many is set.
func (s *Secret) read(getenv func(string) string, many bool) error {
	path, credentials := string(s.File), getenv("CREDENTIALS_DIRECTORY")
	switch {
	case (s.File == "") == (s.Credential == ""):
		return errors.New("set either file or credential")
	case s.File != "":
	case !filepath.IsLocal(s.Credential) || strings.Contains(s.Credential, "/"):
		return errors.New("credential takes a name from LoadCredential=; for a path, use file")
	case credentials == "":
		return fmt.Errorf("$CREDENTIALS_DIRECTORY is not set; run under a systemd unit with LoadCredential=%s:PATH, or use file", s.Credential)
	default:
		path = filepath.Join(credentials, s.Credential)
	}
	text, err := readText(path)
	if err != nil {
		return err
	}
	var values []string
	for i, line := range strings.Split(text, "\n") {
		switch line = strings.TrimSpace(line); {
		case line == "" || line == "#" || strings.HasPrefix(line, "# "):
		case strings.ContainsFunc(line, func(c rune) bool { return c <= ' ' || c > '~' }):
			return fmt.Errorf("%s:%d: a key is one word of printable ASCII, and a comment starts with \"# \"", path, i+1)
		case line[0] == '#':
			// Taking it for a comment could lose a key, and taking it for a key could keep a revoked one alive.
			return fmt.Errorf("%s:%d: a key can't start with #; for a comment, put a space after it", path, i+1)
		default:
			values = append(values, line)
		}
	}
	switch {
	case len(values) == 0:
		return fmt.Errorf("%s holds no key", path)
	case len(values) > 1 && !many:
		return fmt.Errorf("%s holds %d keys, where one is wanted", path, len(values))
	}
	s.values = &values
	return nil
}

func readText(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	if err != nil {
		return "", err
	}
	if len(content) > maxFileBytes {
		return "", fmt.Errorf("%s is over %d MiB", path, maxFileBytes>>20)
	}
	return plainText(content), nil
}

// plainText undoes what editors add: a byte order mark, UTF-16, and CR line ends.
func plainText(content []byte) string {
	text := string(content)
	if low := strings.Index("\xff\xfe\xff", text[:min(2, len(text))]); len(text) >= 2 && low >= 0 {
		units := make([]uint16, len(content)/2)
		for i := range units {
			units[i] = uint16(content[2*i+low]) | uint16(content[2*i+1-low])<<8
		}
		text = string(utf16.Decode(units))
	}
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(strings.TrimPrefix(text, "\ufeff"))
}
