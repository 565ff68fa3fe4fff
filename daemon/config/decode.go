package config

import (
	"fmt"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Aliases let a small file stand for a huge or endless tree, so the walk is bounded.
const (
	maxNodes = 1 << 20
	maxDepth = 32
)

// shorthand is a section that may also be written as one value.
type shorthand interface {
	setShorthand(text string) error
}

// decoder fills structs from YAML nodes. Unlike the library's, it knows each value's key and
// line, goes on after a mistake, and says how to mend it.
type decoder struct {
	*report
	// dir is what relative paths are relative to.
	dir          string
	nodes, depth int
}

// entry is one key of a mapping, with its value.
type entry struct{ key, value *yaml.Node }

// decode sets v from n. key is the value's place, such as endpoints[2].url, and schema is the
// same without indexes and names, such as endpoints[].url.
func (d *decoder) decode(n *yaml.Node, v reflect.Value, key, schema string) {
	if !d.enter(n, key) {
		return
	}
	defer d.leave()
	n = unalias(n)
	if isNull(n) {
		// An empty section is harmless, but a forgotten value would, say, widen a rule.
		if n.Value == "" && isScalar(v.Type()) && !strings.HasSuffix(schema, "[]") {
			d.addf(key, "has no value; fill it in or remove the key")
		}
		return
	}
	if v.Kind() == reflect.Pointer {
		v.Set(reflect.New(v.Type().Elem()))
		v = v.Elem()
	}
	if short, ok := v.Addr().Interface().(shorthand); ok && n.Kind == yaml.ScalarNode {
		d.check(key, short.setShorthand(n.Value))
		return
	}
	switch v.Kind() {
	case reflect.Struct:
		d.decodeStruct(n, v, key, schema)
	case reflect.Map:
		d.decodeMap(n, v, key, schema)
	case reflect.Slice:
		d.decodeList(n, v, key, schema)
	case reflect.Interface:
		d.check(key, n.Decode(v.Addr().Interface()))
	default:
		if n.Kind != yaml.ScalarNode {
			d.addf(key, "want one value, found %s", describe(n))
			return
		}
		d.check(key, setScalar(v, n.Value, schema))
		if path, ok := v.Interface().(Path); ok {
			v.SetString(d.resolve(string(path)))
		}
	}
}

func (d *decoder) enter(n *yaml.Node, key string) bool {
	if d.nodes++; d.nodes > maxNodes || d.depth > maxDepth {
		if d.nodes <= maxNodes+1 {
			d.addAt(n.Line, key, "aliases repeat or nest too much")
			d.nodes = maxNodes + 1
		}
		return false
	}
	d.depth++
	return true
}

func (d *decoder) leave() { d.depth-- }

func (d *decoder) resolve(path string) string {
	if path == "" || Path(path) == Stdout || filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(d.dir, path)
}

func (d *decoder) decodeStruct(n *yaml.Node, v reflect.Value, key, schema string) {
	fields := fieldsOf(v.Type())
	for _, e := range d.entries(n, key) {
		name := e.key.Value
		i := slices.IndexFunc(fields, func(f field) bool { return f.key == name })
		if i < 0 {
			d.addAt(e.key.Line, key, fmt.Sprintf("unknown key %q; %s", name, suggestKey(name, fields)))
			continue
		}
		d.lines[join(key, name)] = e.key.Line
		d.decode(e.value, v.FieldByIndex(fields[i].index), join(key, name), join(schema, name))
	}
}

func (d *decoder) decodeMap(n *yaml.Node, v reflect.Value, key, schema string) {
	v.Set(reflect.MakeMap(v.Type()))
	for _, e := range d.entries(n, key) {
		item, name := reflect.New(v.Type().Elem()).Elem(), e.key.Value
		d.lines[join(key, name)] = e.key.Line
		d.decode(e.value, item, join(key, name), join(schema, "NAME"))
		v.SetMapIndex(reflect.ValueOf(name), item)
	}
}

// decodeList takes a lone value for a list of one.
func (d *decoder) decodeList(n *yaml.Node, v reflect.Value, key, schema string) {
	items := n.Content
	if n.Kind == yaml.ScalarNode {
		items = []*yaml.Node{n}
	} else if n.Kind != yaml.SequenceNode {
		d.addf(key, "want a list, found %s; start each item with \"- \"", describe(n))
		return
	}
	v.Set(reflect.MakeSlice(v.Type(), len(items), len(items)))
	for i, item := range items {
		d.lines[index(key, i)] = item.Line
		if isNull(unalias(item)) {
			d.addf(index(key, i), "the item is empty; fill it in or remove its dash")
		}
		d.decode(item, v.Index(i), index(key, i), schema+"[]")
	}
}

// entries lists a mapping's keys, followed by those that it merges in with "<<" and doesn't override.
func (d *decoder) entries(n *yaml.Node, key string) []entry {
	if !d.enter(n, key) {
		return nil
	}
	defer d.leave()
	if n.Kind != yaml.MappingNode {
		hint := "write them as \"key: value\", with a space after the colon"
		if n.Kind == yaml.SequenceNode {
			hint = "remove the dashes"
		}
		d.addAt(n.Line, key, fmt.Sprintf("want keys and values, found %s; %s", describe(n), hint))
		return nil
	}
	var own, merged []entry
	seen := map[string]int{}
	for pair := range slices.Chunk(n.Content, 2) {
		k, value := unalias(pair[0]), unalias(pair[1])
		d.nodes++
		switch first, repeated := seen[k.Value]; {
		case k.Tag == "!!merge" && value.Kind == yaml.SequenceNode:
			for _, source := range value.Content {
				merged = append(merged, d.entries(unalias(source), key)...)
			}
		case k.Tag == "!!merge":
			merged = append(merged, d.entries(value, key)...)
		case k.Kind != yaml.ScalarNode || k.Value == "":
			d.addAt(k.Line, key, "a key must be a name; quote a value that has brackets or braces")
		case repeated:
			d.addAt(k.Line, join(key, k.Value), fmt.Sprintf("already set on line %d; keep one of the two", first))
		default:
			seen[k.Value] = k.Line
			own = append(own, entry{k, value})
		}
	}
	for _, e := range merged {
		if _, overridden := seen[e.key.Value]; !overridden {
			seen[e.key.Value] = e.key.Line
			own = append(own, e)
		}
	}
	return own
}

func unalias(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.Tag == "!!null" }

func isScalar(t reflect.Type) bool {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return !slices.Contains([]reflect.Kind{reflect.Struct, reflect.Map, reflect.Slice, reflect.Interface}, t.Kind())
}

// describe never quotes the value, which may be a secret in the wrong place.
func describe(n *yaml.Node) string {
	switch n.Kind {
	case yaml.MappingNode:
		return "keys and values"
	case yaml.SequenceNode:
		return "a list"
	}
	return "one value"
}

func join(key, name string) string { return strings.TrimPrefix(key+"."+name, ".") }

func index(key string, i int) string { return key + "[" + strconv.Itoa(i) + "]" }
