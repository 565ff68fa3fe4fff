package config

import (
	"reflect"
	"slices"
	"strings"
	"testing"
)

func TestReleasedKeysRemain(t *testing.T) {
	schema := schemaKeys(reflect.TypeFor[Config](), "")
	released := strings.Fields(readDoc(t, "testdata/c948fc8/keys.txt"))
	if len(released) == 0 {
		t.Fatal("the fixture lists no keys")
	}
	for _, key := range released {
		if !slices.Contains(schema, key) {
			t.Errorf("the released key %s is gone", key)
		}
	}
}

func TestSectionsAreOwnTaggedTypes(t *testing.T) {
	root := reflect.TypeFor[Config]()
	var walk func(reflect.Type)
	walk = func(section reflect.Type) {
		switch section.Kind() {
		case reflect.Pointer, reflect.Slice, reflect.Map:
			walk(section.Elem())
		case reflect.Struct:
			if section.PkgPath() != root.PkgPath() {
				t.Errorf("%s belongs to another package, where a change could rename a key", section)
			}
			for f := range section.Fields() {
				if !f.IsExported() {
					continue
				}
				if f.Tag.Get("yaml") == "" {
					t.Errorf("%s.%s has no yaml tag", section, f.Name)
				}
				walk(f.Type)
			}
		}
	}
	walk(root)
}
