package lab

import (
	"context"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/nodekiln/nodekiln/internal/base/host"
)

var (
	//go:embed programs/coredns.go
	corednsMain string
	//go:embed programs/flannel.go
	flannelMain string
	//go:embed programs/pause.go
	pauseMain string
)

// goBuild says how to compile static programs from a Go module.
type goBuild struct {
	module   string            // path@version; empty for the standard library alone
	main     string            // the text of main.go, if a program is built from that
	programs map[string]string // file name to package
	set      string            // variable=value, for the linker
}

// part returns a folder that holds the programs.
func (b goBuild) part(name string) part {
	return part{name: name, recipe: fmt.Sprint(b, gcflags), build: b.run}
}

// gcflags spare the compiler the debugging data that the linker would drop, and the optimising of Kubernetes's
// libraries, which are most of the code and are hardly called.
var gcflags = []string{"-gcflags=all=-dwarf=false", "-gcflags=k8s.io/...=-dwarf=false -N -l"}

// run builds inside a module of its own, because `go install` refuses modules
// that have replace directives.
func (b goBuild) run(ctx context.Context, w workshop) error {
	if b.main != "" {
		if err := os.WriteFile(filepath.Join(w.work, "main.go"), []byte(b.main), 0o644); err != nil {
			return err
		}
	}
	steps := [][]string{{"mod", "init", "lab"}}
	if b.module != "" {
		// Not `go get`, which would also download all that the module's own main imports.
		steps = append(steps, []string{"mod", "edit", "-require", b.module})
	}
	ldflags := "-ldflags=-s -w"
	if b.set != "" {
		ldflags += " -X " + b.set
	}
	for name, pkg := range b.programs {
		build := append([]string{"build", "-mod=mod", "-trimpath", "-buildvcs=false", ldflags}, gcflags...)
		steps = append(steps, append(build, "-o", filepath.Join(w.out, name), pkg))
	}
	return w.runGo(ctx, steps)
}

func (w workshop) runGo(ctx context.Context, steps [][]string) error {
	for _, args := range steps {
		if err := host.Run(ctx, w.goCommand(ctx, args...)); err != nil {
			return err
		}
	}
	return nil
}

func (w workshop) goCommand(ctx context.Context, args ...string) *exec.Cmd {
	cmd := host.Command(ctx, "go", args...)
	cmd.Dir = w.work
	cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0", "GOOS=linux", "GOARCH=amd64", "GOAMD64=v1", "GOWORK=off",
		"GOGC=300") // for the compiler
	return cmd
}

func containerdPrograms() part {
	const module = "github.com/containerd/containerd/v2"
	return goBuild{
		module: module + "@v" + containerdVersion,
		programs: map[string]string{
			"containerd":              module + "/cmd/containerd",
			"containerd-shim-runc-v2": module + "/cmd/containerd-shim-runc-v2",
			"ctr":                     module + "/cmd/ctr",
		},
		set: module + "/version.Version=v" + containerdVersion,
	}.part("containerd-" + containerdVersion)
}

func crictlProgram() part {
	const module = "sigs.k8s.io/cri-tools"
	return goBuild{
		module:   module + "@v" + crictlVersion,
		programs: map[string]string{"crictl": module + "/cmd/crictl"},
		set:      module + "/pkg/version.Version=v" + crictlVersion,
	}.part("crictl-" + crictlVersion)
}

func etcdProgram(version string) part {
	const module = "go.etcd.io/etcd/server/v3"
	return goBuild{module: module + "@v" + version, programs: map[string]string{"etcd": module}}.part("etcd-" + version)
}

func corednsProgram(version string) part {
	return goBuild{
		module:   "github.com/coredns/coredns@v" + version,
		main:     corednsMain,
		programs: map[string]string{"coredns": "main.go"},
	}.part("coredns-" + version)
}

func flannelProgram() part {
	return goBuild{
		module:   "github.com/flannel-io/flannel@v" + flannelVersion,
		main:     flannelMain,
		programs: map[string]string{"flanneld": "main.go"},
	}.part("flannel-" + flannelVersion)
}

func pauseProgram() part {
	return goBuild{main: pauseMain, programs: map[string]string{"pause": "main.go"}}.part("pause")
}
