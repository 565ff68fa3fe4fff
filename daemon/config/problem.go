package config

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"
	"strings"
)

const maxProblems = 20

// Problem is one mistake in a configuration.
type Problem struct {
	// Line is 0 where the value came from a flag, or the mistake is an omission.
	Line    int    `json:"line,omitempty"`
	Key     string `json:"key,omitempty"`
	Message string `json:"message"`
}

// Error lists what is wrong with a configuration, in the order of its lines.
type Error struct {
	File     string
	Problems []Problem
}

func (e *Error) Error() string {
	var lines []string
	for _, p := range e.Problems {
		var parts []string
		if p.Line > 0 {
			parts = append(parts, fmt.Sprintf("%s:%d", e.File, p.Line))
		} else if e.File != "" {
			parts = append(parts, e.File)
		}
		if p.Key != "" {
			parts = append(parts, p.Key)
		}
		lines = append(lines, strings.Join(append(parts, p.Message), ": "))
	}
	return strings.Join(lines, "\n")
}

// Warnings lists what is valid but may be unintended, such as a file of keys that holds none.
func (c *Config) Warnings() []Problem { return c.warnings }

// LogWarnings logs each of the Warnings.
func (c *Config) LogWarnings(logger *slog.Logger) {
	for _, w := range c.warnings {
		logger.Warn("configuration applied with a warning", "key", w.Key, "cause", w.Message)
	}
}

// report gathers problems, and remembers on which line each key stands.
type report struct {
	file     string
	lines    map[string]int
	problems []Problem
	warnings []Problem
}

// warn records something that is valid, but that the operator should hear of.
func (r *report) warn(key, message string) {
	if len(r.warnings) < maxProblems {
		r.warnings = append(r.warnings, Problem{r.lines[key], key, message})
	}
}

func (r *report) addAt(line int, key, message string) {
	if len(r.problems) < maxProblems {
		r.problems = append(r.problems, Problem{line, key, message})
	}
}

// addf places a problem at its key, or at the nearest section around it that the file has.
func (r *report) addf(key, format string, args ...any) {
	place := key
	for r.lines[place] == 0 && place != "" {
		place = place[:max(strings.LastIndexAny(place, ".["), 0)]
	}
	r.addAt(r.lines[place], key, fmt.Sprintf(format, args...))
}

// check records err, if there is one, and reports whether there was none.
func (r *report) check(key string, err error) bool {
	if err != nil {
		r.addf(key, "%v", err)
	}
	return err == nil
}

// forget drops the lines of a key that a flag has overridden.
func (r *report) forget(key string) {
	for known := range r.lines {
		if known == key || strings.HasPrefix(known, key+".") || strings.HasPrefix(known, key+"[") {
			delete(r.lines, known)
		}
	}
}

func (r *report) err() error {
	if len(r.problems) == 0 {
		return nil
	}
	slices.SortStableFunc(r.problems, func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
	return &Error{r.file, r.problems}
}
