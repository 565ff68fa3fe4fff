package config

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// field is one key of a section.
type field struct {
	key   string
	index []int
	typ   reflect.Type
}

// fieldsOf lists a section's keys, which are its fields' yaml tags. Embedded structs are inline.
func fieldsOf(t reflect.Type) []field {
	var fields []field
	for _, f := range reflect.VisibleFields(t) {
		if key, _, _ := strings.Cut(f.Tag.Get("yaml"), ","); key != "" {
			fields = append(fields, field{key, f.Index, f.Type})
		}
	}
	return fields
}

// schemaKeys lists every key below t, sections included, as in endpoints[].url and models.NAME.required.
func schemaKeys(t reflect.Type, prefix string) []string {
	switch t.Kind() {
	case reflect.Pointer:
		return schemaKeys(t.Elem(), prefix)
	case reflect.Slice:
		return schemaKeys(t.Elem(), prefix+"[]")
	case reflect.Map:
		return schemaKeys(t.Elem(), prefix+".NAME")
	case reflect.Struct:
		var keys []string
		for _, f := range fieldsOf(t) {
			keys = append(keys, join(prefix, f.key))
			keys = append(keys, schemaKeys(f.typ, join(prefix, f.key))...)
		}
		return keys
	}
	return nil
}

// suggestKey says what was probably meant by a key that the section lacks.
func suggestKey(name string, fields []field) string {
	var valid []string
	for _, f := range fields {
		valid = append(valid, f.key)
	}
	if near := nearest(name, valid); near != "" {
		return fmt.Sprintf("did you mean %q?", near)
	}
	var places []string
	plain := strings.ReplaceAll(name, "-", "_")
	for _, key := range schemaKeys(reflect.TypeFor[Config](), "") {
		if key == plain || strings.HasSuffix(key, "."+plain) || strings.ReplaceAll(key, ".", "_") == plain {
			places = append(places, key)
		}
	}
	switch {
	case len(places) == 1 && !strings.Contains(places[0], "."):
		return "it belongs at the top level, without indentation"
	case len(places) > 0 && len(places) <= 3:
		return "it belongs at " + strings.Join(places, " or ") + "; check the indentation"
	}
	return "the keys here are " + strings.Join(valid, ", ")
}

// nearest returns the choice of which text looks like a misspelling, or "".
func nearest(text string, choices []string) string {
	if len(text) > 64 {
		return ""
	}
	plain := strings.NewReplacer("_", "", "-", "", " ", "")
	text = plain.Replace(strings.ToLower(text))
	best, least := "", min(len(text)/3, 2)+1
	for _, choice := range choices {
		if distance := levenshtein.ComputeDistance(text, plain.Replace(strings.ToLower(choice))); distance < least {
			best, least = choice, distance
		}
	}
	return best
}

// oneOf refuses a value that is not among the choices.
func oneOf(value string, choices ...string) error {
	if slices.Contains(choices, value) {
		return nil
	}
	if near := nearest(value, choices); near != "" {
		return fmt.Errorf("%q is unknown; did you mean %q?", value, near)
	}
	return fmt.Errorf("%q is unknown; choose from %s", value, strings.Join(choices, ", "))
}
