package catalog

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"
	"gopkg.in/yaml.v3"
)

const manual = "../../../docs/reference/catalog.md"

var update = flag.Bool("update", false, "rewrite versions.schema.json and docs/reference/catalog-keys.md")

func read(t testing.TB, path string) []byte {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return text
}

func TestSchemaFileIsCurrent(t *testing.T) {
	const path = "../../../versions.schema.json"
	if *update {
		if err := os.WriteFile(path, Schema(), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if !bytes.Equal(read(t, path), Schema()) {
		t.Error("versions.schema.json is stale: run go test ./internal/input/catalog -update")
	}
}

// validate checks a catalog as an editor does, to which a date is a string.
func validate(t *testing.T, text []byte) error {
	t.Helper()
	var schema jsonschema.Schema
	if err := json.Unmarshal(Schema(), &schema); err != nil {
		t.Fatal(err)
	}
	resolved, err := schema.Resolve(nil)
	if err != nil {
		t.Fatal(err)
	}
	var instance any
	if err := yaml.Unmarshal(regexp.MustCompile(`eol: ([0-9-]+)`).ReplaceAll(text, []byte(`eol: "$1"`)), &instance); err != nil {
		t.Fatal(err)
	}
	return resolved.Validate(instance)
}

func TestSamplesSuitParserAndSchema(t *testing.T) {
	samples := map[string][]byte{
		"starter":             Starter(),
		"starter with extras": regexp.MustCompile(`(?m)^( *)# ( *[a-z0-9_]+:( [\[{].*)?)$`).ReplaceAll(Starter(), []byte("$1$2")),
		"repository":          read(t, "../../../versions.yaml"),
		"full":                read(t, "testdata/full.yaml"),
	}
	for i, block := range regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllSubmatch(read(t, manual), -1) {
		if !bytes.Contains(block[1], []byte("schema: 1")) {
			block[1] = append([]byte(minimal), block[1]...)
		}
		samples[fmt.Sprint("example ", i+1, " of the manual")] = block[1]
	}
	for i, block := range regexp.MustCompile("(?s)```yaml\n(defaults.*?)```").FindAllSubmatch(read(t, "../../../docs/guides/node.md"), -1) {
		samples[fmt.Sprint("example ", i+1, " of the node's guide")] = append([]byte(minimal), block[1]...)
	}
	if bytes.Equal(samples["starter"], samples["starter with extras"]) {
		t.Error("the starter has no commented examples")
	}
	for name, text := range samples {
		if _, err := Parse(name, text); err != nil {
			t.Error(err)
		}
		if err := validate(t, text); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestSchemaRefusesMistakes(t *testing.T) {
	for _, text := range []string{
		"schema: 1", minimal + "extra: 1", minimal + "    variant: a", withDefaults("os: ubuntu-jammy"), withDefaults("runc: 1.4.x"),
		withDefaults("files: [{content: a}]"), withDefaults("images: {v9: 'a:1'}"), minimal + "variants: {a: {pakages: jq}}",
	} {
		if validate(t, []byte(text)) == nil {
			t.Errorf("the schema accepts:\n%s", text)
		}
	}
}

func TestStarterMatchesTheRepository(t *testing.T) {
	equal(t, mustParse(t, string(Starter())).Images(), mustParse(t, string(read(t, "../../../versions.yaml"))).Images())
}

func TestEverySettingIsSampled(t *testing.T) {
	for _, f := range settings() {
		if !bytes.Contains(read(t, "testdata/full.yaml"), []byte(f.name+":")) {
			t.Errorf("%s is missing from testdata/full.yaml", f.name)
		}
	}
}

// The descriptions are all that the manual and editors say of the defaults.
func TestDescribedDefaultsAreTheRealOnes(t *testing.T) {
	for _, f := range settings() {
		_, preset, stated := strings.Cut(strings.TrimSuffix(f.schema.Description, "."), " Default: ")
		if !stated || f.name == "crictl" || f.name == "smoke" { // these two depend on other keys
			continue
		}
		if strings.Contains(preset, ",") {
			preset = "[" + preset + "]"
		}
		t.Run(f.name, func(t *testing.T) {
			stated, silent := mustParse(t, withDefaults(f.name+": "+preset)).Images(), mustParse(t, minimal).Images()
			for _, img := range []*Image{&stated[0], &silent[0]} {
				img.Testing.Runners = img.Runners()
			}
			equal(t, stated, silent)
		})
	}
}
