package e2e

import (
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"
)

func TestReliabilityPageCitesTestsThatExist(t *testing.T) {
	t.Parallel()
	root := os.DirFS("../..")
	page, err := fs.ReadFile(root, "docs/reliability.md")
	if err != nil {
		t.Fatal(err)
	}
	var sources strings.Builder
	for _, pattern := range []string{"daemon/*/*_test.go", "benchmarks/soak/*_test.go"} {
		paths, _ := fs.Glob(root, pattern)
		for _, path := range paths {
			source, _ := fs.ReadFile(root, path)
			sources.Write(source)
		}
	}
	cited := regexp.MustCompile("`(Test\\w+)`").FindAllSubmatch(page, -1)
	if len(cited) == 0 {
		t.Error("the page cites no test")
	}
	for _, name := range cited {
		if !strings.Contains(sources.String(), "\nfunc "+string(name[1])+"(") {
			t.Errorf("there is no %s", name[1])
		}
	}
}
