package openai

import (
	"bytes"
	"slices"
	"strings"
)

// IDSegment stands for an id in a route's path.
const IDSegment = "{id}"

// unservedVideoRoutes are routes of OpenAI's that no engine mounts, and that would pass for a job's id.
var unservedVideoRoutes = [...]string{videos + "/edits", videos + "/extensions", videos + "/characters"}

// Find looks a path up exactly as it is spelt, and returns its first route and the {id} in it, if any.
func Find(path []byte) (route *Route, id []byte) {
	for i := range table[:RouteCount-1] {
		if r := &table[i]; r.Path == string(path) && !bytes.ContainsRune(path, '{') {
			return r, nil
		}
	}
	if id, ok := bytes.CutPrefix(path, []byte("/v1/models/")); ok && len(id) > 0 {
		return row("models", "/v1/models/{id}"), id
	}
	if slices.Contains(unservedVideoRoutes[:], string(path)) {
		return nil, nil
	}
	for i := range table {
		if !table[i].Is(NamesResponse | NamesJob) {
			continue
		}
		if id, ok := Match(table[i].Path, path); ok {
			return &table[i], id
		}
	}
	return nil, nil
}

// Match reports whether a path fits a pattern with at most one {id}, and returns that id.
func Match(pattern string, path []byte) (id []byte, ok bool) {
	before, after, hasID := strings.Cut(pattern, IDSegment)
	if !hasID {
		return nil, pattern == string(path)
	}
	end := len(path) - len(after)
	if end < len(before) || string(path[:len(before)]) != before || string(path[end:]) != after || !ValidID(path[len(before):end]) {
		return nil, false
	}
	return path[len(before):end], true
}

// ValidID reports whether id can be put in a path without changing which route that names.
func ValidID[T string | []byte](id T) bool {
	for i := range len(id) {
		if c := id[i]; c != '_' && c != '-' && (c < '0' || c > '9') && (c|0x20 < 'a' || c|0x20 > 'z') {
			return false
		}
	}
	return len(id) > 0 && len(id) <= maxIDBytes
}

// ForMethod returns the route with r's path and that method. If there is none it returns r, and false.
func (r *Route) ForMethod(method []byte) (*Route, bool) {
	for i := r.Index; i < RouteCount; i++ {
		if table[i].Path == r.Path && table[i].Method == string(method) {
			return &table[i], true
		}
	}
	return r, false
}

// Methods lists those that r's path takes, as the Allow header does.
func (r *Route) Methods() string {
	var methods []string
	for i := range table {
		if table[i].Path == r.Path && !slices.Contains(methods, table[i].Method) {
			methods = append(methods, table[i].Method)
		}
	}
	return strings.Join(methods, ", ")
}

// ForContent returns the row for JSON, if r takes either that or a form and the Content-Type says JSON.
func (r *Route) ForContent(contentType []byte) *Route {
	kind, _, _ := bytes.Cut(contentType, []byte(";"))
	if !r.Is(Multipart) || !bytes.EqualFold(bytes.TrimSpace(kind), []byte("application/json")) {
		return r
	}
	if next := &table[r.Index+1]; next.Path == r.Path && next.Is(JSON) {
		return next
	}
	return r
}

// Lookup returns the route by which an engine is asked whether it holds the id that r names.
func (r *Route) Lookup() *Route {
	if !r.Is(NamesJob) {
		return row("responses", responses+"/"+IDSegment)
	}
	return &table[slices.IndexFunc(table[:], func(other Route) bool { return other.Name == r.Name && other.Is(NamesJob) })]
}

// HasID reports whether a body is a JSON object with that id.
func HasID(body []byte, id string) bool {
	own, _ := text(member(body, "id"))
	return own == id
}
