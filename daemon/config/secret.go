package config

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"warmpath/assets/textfile"
)

// maxFileMiB bounds the configuration file and each file of secrets.
const maxFileMiB = 4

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

// Value is the secret, or "" if s is nil or its file holds no key.
func (s *Secret) Value() string {
	if s == nil || s.values == nil || len(*s.values) == 0 {
		return ""
	}
	return (*s.values)[0]
}

// ReadSecret reads a file of one secret, as the daemon reads admin.token. It is "" if the file holds no key.
func ReadSecret(path string) (string, error) {
	s := Secret{File: Path(path)}
	err := s.read(path, false)
	return s.Value(), err
}

// path returns the file that holds the keys.
func (s *Secret) path(getenv func(string) string) (string, error) {
	credentials := getenv("CREDENTIALS_DIRECTORY")
	switch {
	case (s.File == "") == (s.Credential == ""):
		return "", errors.New("set either file or credential")
	case s.File != "":
		return string(s.File), nil
	case !filepath.IsLocal(s.Credential) || strings.Contains(s.Credential, "/"):
		return "", errors.New("credential takes a name from LoadCredential=; for a path, use file")
	case credentials == "":
		return "", fmt.Errorf("$CREDENTIALS_DIRECTORY is not set; run under a systemd unit with LoadCredential=%s:PATH, or use file", s.Credential)
	}
	return filepath.Join(credentials, s.Credential), nil
}

// read loads the keys at path. There may be none, and several only if many is set.
func (s *Secret) read(path string, many bool) error {
	text, err := textfile.ReadFile(path, maxFileMiB)
	if err != nil {
		return err
	}
	var values []string
	for i, line := range textfile.Lines(text) {
		line = strings.TrimSpace(line)
		switch {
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
	if len(values) > 1 && !many {
		return fmt.Errorf("%s holds %d keys, where one is wanted", path, len(values))
	}
	s.values = &values
	return nil
}

// secret reads s, and reports whether it is set and could be read.
func (v *validator) secret(key string, s *Secret, many bool) bool {
	if s == nil {
		return false
	}
	path, err := s.path(v.getenv)
	return v.check(key, err) && v.check(key, s.read(path, many))
}
