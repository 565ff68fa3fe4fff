package kubernetes

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// No test builds the image, so this holds its recipe to the files that depend on it.
func TestDockerfileFitsTheManifestsAndTheModule(t *testing.T) {
	recipe := read(t, "../Dockerfile")
	for _, fact := range []struct {
		pattern, prefix string
		files           []string
	}{
		{`golang:(\d+\.\d+)-`, "\ngo ", []string{"../../../go.mod"}},
		{`USER (\d+)`, "runAsUser: ", []string{"picker.yaml", "proxy.yaml"}},
		{`STATE_DIRECTORY=(\S+)`, "name: state, mountPath: ", []string{"picker.yaml", "proxy.yaml"}},
	} {
		match := regexp.MustCompile(fact.pattern).FindStringSubmatch(recipe)
		if match == nil {
			t.Fatalf("the Dockerfile has nothing like %s", fact.pattern)
		}
		for _, file := range fact.files {
			if want := fact.prefix + match[1]; !strings.Contains(read(t, file), want) {
				t.Errorf("%s lacks %q", file, want)
			}
		}
	}
}
