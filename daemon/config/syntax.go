package config

import (
	"errors"
	"io"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"warmpath/assets/textfile"
)

var (
	yamlLine    = regexp.MustCompile(`^yaml: (?:line (\d+): )?`)
	bareIPv6    = regexp.MustCompile(`(^|\s)\[[0-9a-fA-F:.]*\]:\d`)
	bareStar    = regexp.MustCompile(`[\s\[]\*($|[\s,\].])`)
	lookalike   = regexp.MustCompile(`^[\s-]*(\w+:)?\x{a0}`)
	tabIndented = regexp.MustCompile(`^ *\t`)
)

// parseYAML returns the one document in text, or nil if there is none or it is broken.
func parseYAML(text []byte, r *report) *yaml.Node {
	lines := textfile.Lines(text)
	for i, line := range lines {
		control := func(c rune) bool { return c != '\t' && unicode.IsControl(c) }
		switch {
		case !utf8.ValidString(line) || strings.ContainsFunc(line, control):
			r.addAt(i+1, "", "this is not UTF-8 text; save the file as UTF-8")
			return nil
		case lookalike.MatchString(line):
			r.addAt(i+1, "", "this line has a no-break space, as text pasted from a web page can; use plain spaces")
			return nil
		case strings.TrimSpace(line) == "":
			// The library takes a tab for indentation even where nothing follows it.
			lines[i] = ""
		}
	}
	documents := yaml.NewDecoder(strings.NewReader(strings.Join(lines, "\n")))
	var root *yaml.Node
	for {
		var document yaml.Node
		switch err := documents.Decode(&document); {
		case errors.Is(err, io.EOF):
			return root
		case err != nil:
			line, message := explainSyntax(err, lines)
			r.addAt(line, "", message)
			return nil
		case len(document.Content) == 0 || isNull(document.Content[0]):
		case root != nil:
			r.addAt(document.Line, "", "a second document starts here; remove the --- line")
			return nil
		default:
			root = document.Content[0]
		}
	}
}

// explainSyntax finds the line at fault. The library names the start of the enclosing block, or no line.
func explainSyntax(err error, lines []string) (int, string) {
	cause, first := yamlLine.ReplaceAllString(err.Error(), ""), 0
	if match := yamlLine.FindStringSubmatch(err.Error()); match != nil {
		named, _ := strconv.Atoi(match[1])
		first = min(max(named-1, 0), len(lines)-1)
	}
	// The fault is on the first line with which the text fails in this way.
	low, high := first, len(lines)-1
	for low < high {
		if middle := (low + high) / 2; failsWith(strings.Join(lines[:middle+1], "\n"), cause) {
			high = middle
		} else {
			low = middle + 1
		}
	}
	hint := "check this line's indentation and colon, and that quotes and brackets up to here are closed"
	switch line := lines[low]; {
	case tabIndented.MatchString(line):
		hint = "indent with spaces, not tabs"
	case strings.HasPrefix(line, "```"):
		hint = "remove the Markdown fence"
	case bareIPv6.MatchString(line):
		hint = `put the IPv6 address in quotes, as in "[::1]:8000"`
	case bareStar.MatchString(line):
		hint = "put the * in quotes"
	}
	return low + 1, "not valid YAML (" + cause + "); " + hint
}

func failsWith(text, cause string) bool {
	documents := yaml.NewDecoder(strings.NewReader(text))
	for {
		if err := documents.Decode(new(yaml.Node)); err != nil {
			return yamlLine.ReplaceAllString(err.Error(), "") == cause
		}
	}
}
