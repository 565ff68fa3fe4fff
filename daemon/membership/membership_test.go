package membership

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"

	"warmpath/daemon/config"
	"warmpath/daemon/discovery"
	"warmpath/daemon/state"
)

const a, b, c = "http://a:1", "http://b:1", "http://c:1"

func configured(urls ...string) *config.Config {
	file := &config.Config{EndpointDefaults: config.EndpointOptions{Pool: []string{"fallback"}}}
	for _, url := range urls {
		file.Endpoints = append(file.Endpoints, config.Endpoint{URL: url, EndpointOptions: config.EndpointOptions{Pool: []string{"written"}}})
	}
	return file
}

func discovered(pool string, urls ...string) (view discovery.View) {
	for _, url := range urls {
		view.Endpoints = append(view.Endpoints, discovery.Endpoint{URL: url, Pool: pool, Source: "dns"})
	}
	return view
}

func added(pool string, urls ...string) (stored state.State) {
	for _, url := range urls {
		stored.Endpoints = append(stored.Endpoints, state.Endpoint{URL: url, Pool: pool})
	}
	return stored
}

// summary is like "+a/config/pool -b".
func summary(change Change) string {
	var words []string
	for _, e := range change.Endpoints {
		words = append(words, fmt.Sprintf("+%s/%s/%s", e.URL, e.Source, strings.Join(e.Pool, ",")))
	}
	for _, url := range change.Removed {
		words = append(words, "-"+url)
	}
	return strings.NewReplacer("http://", "", ":1", "").Replace(strings.Join(words, " "))
}

func TestMerge(t *testing.T) {
	f := func(s Sources, want string) {
		t.Helper()
		if got := summary(s.Wanted().Since(Wanted{})); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	f(Sources{Config: configured()}, "")
	f(Sources{configured(c), added("", b), discovered("found", a)}, "+a/dns/found +b/api/fallback +c/config/written")
	f(Sources{configured(a), added("asked", a, b), discovered("found", a, b, c)}, "+a/config/written +b/api/asked +c/dns/found")
	f(Sources{configured(a), state.State{Removed: []string{a, b}}, discovered("", b, c)}, "+c/dns/fallback")
	f(Sources{Config: configured(), Stored: added("", "http://A:1/v1", "nonsense", b)}, "+b/api/fallback")
}

func TestOnlyWhatDiffersIsAChange(t *testing.T) {
	file := configured(a)
	before := Sources{Config: file, Discovered: discovered("x", b)}
	f := func(after Sources, want string) {
		t.Helper()
		if got := summary(after.Wanted().Since(before.Wanted())); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	f(before, "")
	f(Sources{file, state.State{Drained: []string{a}}, discovered("x", b)}, "")
	f(Sources{Config: file, Discovered: discovered("x", a, b, c)}, "+c/dns/x")
	f(Sources{Config: file, Discovered: discovered("y", b)}, "+b/dns/y")
	f(Sources{Config: file, Discovered: discovered("x", c)}, "+c/dns/x -b")
	f(Sources{Config: file, Stored: added("x", b)}, "+b/api/x")
	f(Sources{file, state.State{Removed: []string{a}}, discovered("x", b)}, "-a")
	// A reload may have changed the defaults, or the contents of a secret.
	f(Sources{Config: configured(), Discovered: discovered("x", b)}, "+b/dns/x -a")
}

func TestDrainedAndHidden(t *testing.T) {
	s := Sources{configured(a, b), state.State{Drained: []string{a}, Removed: []string{b, c}}, discovery.View{Drained: []string{a, c}}}
	if got := slices.Sorted(maps.Keys(s.Drained())); !slices.Equal(got, []string{a, c}) {
		t.Errorf("drained: %v", got)
	}
	if got := s.Hidden(); !slices.Equal(got, []string{b}) {
		t.Errorf("hidden: %v", got)
	}
}

func TestEdits(t *testing.T) {
	type request func(Sources) (Edit, error)
	add := func(url, pool string) request {
		return func(s Sources) (Edit, error) { return s.Add(state.Endpoint{URL: url, Pool: pool}) }
	}
	remove := func(url string) request { return func(s Sources) (Edit, error) { return s.Remove(url) } }
	drain := func(urls ...string) request { return func(s Sources) (Edit, error) { return s.Drain(urls, false) } }
	undrain := func(urls ...string) request { return func(Sources) (Edit, error) { return Undrain(urls), nil } }
	// a is configured, b is discovered, and nothing names c.
	f := func(stored state.State, ask request, want state.State, wantErr error) {
		t.Helper()
		edit, err := ask(Sources{configured(a), stored, discovered("", b)})
		if !errors.Is(err, wantErr) {
			t.Errorf("got the error %v, want %v", err, wantErr)
		}
		if err != nil {
			return
		}
		edit(&stored)
		if fmt.Sprint(stored) != fmt.Sprint(want) {
			t.Errorf("got %+v, want %+v", stored, want)
		}
	}
	none, full := state.State{}, make([]string, maxStored)
	f(none, add(c, "p"), added("p", c), nil)
	f(added("p", c), add(c, "q"), added("q", c), nil)
	f(state.State{Removed: []string{a}}, add(a, ""), none, nil)
	f(none, add(a, "p"), none, ErrConfigured)
	f(added("", full...), add(c, ""), none, ErrFull)

	f(added("", c), remove(c), none, nil)
	f(state.State{Drained: []string{a}}, remove(a), state.State{Removed: []string{a}}, nil)
	f(added("", b), remove(b), state.State{Removed: []string{b}}, nil)
	f(state.State{Removed: full}, remove(a), none, ErrFull)
	f(state.State{Removed: full}, remove(c), state.State{Removed: full}, nil)

	f(state.State{Drained: []string{b}}, drain(b, a), state.State{Drained: []string{a, b}}, nil)
	f(state.State{Drained: full}, drain(a), none, ErrFull)
	f(state.State{Drained: []string{a, b}}, undrain(a, c), state.State{Drained: []string{b}}, nil)

	if _, err := add(c, "two words")(Sources{Config: configured()}); err == nil {
		t.Error("a pool of two words was accepted")
	}
}

func TestMatch(t *testing.T) {
	known := []string{"https://a:2", a, b, "http://[::1]:1", a}
	f := func(text string, want ...string) {
		t.Helper()
		got, err := Match(text, known)
		if !reflect.DeepEqual(got, want) || errors.Is(err, ErrUnknown) != (want == nil) {
			t.Errorf("%q: got %v, %v; want %v", text, got, err, want)
		}
	}
	f("http://A:1/v1/", a)
	f("a:2", "https://a:2")
	f("A", a, "https://a:2")
	f("[::1]", "http://[::1]:1")
	f("c")
	f("http://a:2")
	if _, err := Match("ftp://a/", known); err == nil || errors.Is(err, ErrUnknown) {
		t.Errorf("a malformed URL gave %v", err)
	}
}

func TestATerminatedPodStaysClosedUntilItIsRemoved(t *testing.T) {
	terminating := discovered("", a, b, c)
	terminating.Drained = []string{a, b, c}
	applied := Sources{Config: configured(c), Discovered: terminating}.Wanted()
	// a has gone, a new pod has b's address, and c stays through the configuration.
	now := Sources{Config: configured(c), Discovered: discovered("", b)}
	if got := now.Closed(applied); !maps.Equal(got, map[string]bool{a: true}) {
		t.Errorf("closed: %v", got)
	}
	if got := now.Closed(now.Wanted()); len(got) != 0 {
		t.Errorf("closed after its removal: %v", got)
	}
}
