package manifests

import (
	"bytes"
	"embed"
	"strconv"
	"text/template"
)

//go:embed smoke
var smokeFiles embed.FS

// SmokeValues are what the smoke test's files leave open.
type SmokeValues struct {
	Kubernetes      string // 1.34.3
	KubeadmAPI      string // v1beta3 or v1beta4
	ImageRepository string
	Pause           string
	Emulated        bool
}

// Smoke fills in one file of the smoke folder. Its blanks are written <% so %>,
// which leaves {{ this }} to cloud-init.
func Smoke(name string, values SmokeValues) ([]byte, error) {
	file, err := template.New(name).Delims("<%", "%>").
		Funcs(template.FuncMap{"quote": strconv.Quote}).
		ParseFS(smokeFiles, "smoke/"+name, "smoke/host-programs.tmpl")
	if err != nil {
		return nil, err
	}
	var text bytes.Buffer
	err = file.Execute(&text, values)
	return text.Bytes(), err
}
