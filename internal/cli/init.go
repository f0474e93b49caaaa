package cli

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nodekiln/nodekiln/internal/app/release"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/base/textfile"
	"github.com/nodekiln/nodekiln/internal/client/grype"
	"github.com/nodekiln/nodekiln/internal/export/workflow"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/migrate"
)

// initialised is the result of init.
type initialised struct {
	Catalog   string            `json:"catalog"`
	Schema    string            `json:"schema,omitempty"` // unless the catalog was there already
	Workflows []writtenWorkflow `json:"workflows,omitempty"`
	From      *migrate.Result   `json:"from,omitempty"`
}

func (a *app) initCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Write a starter catalog, and its schema for editors",
		Example: "  nodekiln init\n  nodekiln init --catalog images/versions.yaml\n" +
			"  nodekiln init --from k8s-capi-images/overrides\n  nodekiln init --ci github\n" +
			"  nodekiln init --ci gitlab",
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	from := flags.String("from", "",
		"make the catalog of the image-builder variable files, or OSISM overrides, in this `folder`")
	system := flags.String("ci", "",
		"also write the workflows of this `system`, github or gitlab; a catalog that is there stays")
	signing := flags.String("signing", "",
		"`how` the workflows sign: key or keyless (default: key for gitlab, or if the repository has a cosign.pub)")
	return runs(cmd, func(ctx context.Context, _ []string) error {
		result := initialised{Catalog: a.catalog}
		ci, err := a.prepareWorkflows(ctx, *system, *signing)
		switch {
		case err != nil:
		case !exists(a.catalog):
			err = a.writeCatalog(ctx, *from, &result)
		case ci.files == nil || *from != "":
			err = fmt.Errorf("%s exists already; edit it, or choose another name with --catalog", a.catalog)
		}
		if err != nil {
			return err
		}
		if lack := grype.Installed(); lack != nil && result.Schema != "" {
			progress.Warnf(ctx, "the catalog has `scan: true`, but %v", lack)
		}
		if result.Workflows, err = ci.write(ctx); err != nil {
			return err
		}
		return answer(a, result, func(w io.Writer) {
			if result.From != nil {
				printMigration(w, *result.From)
			}
			if result.Schema != "" {
				say(w, "Wrote %s; editors find its schema in %s. Next: nodekiln plan", a.catalog, result.Schema)
			}
			if ci.files != nil {
				ci.print(w, result.Workflows)
			}
		})
	})
}

// writeCatalog writes the starter, or else what the variable files in from amount to.
func (a *app) writeCatalog(ctx context.Context, from string, result *initialised) error {
	text := catalog.Starter()
	if a.given("from") {
		if from == "" {
			return usagef("--from is empty; give a folder")
		}
		table, err := a.compatibility()
		if err != nil {
			return err
		}
		migration, err := migrate.From(from, table.EndOfLife)
		if err != nil {
			return release.Usage(err)
		}
		text, result.From = migration.Catalog, &migration
	}
	// A schema that is there already stays, since another catalog may use it.
	result.Schema = filepath.Join(filepath.Dir(a.catalog), "versions.schema.json")
	if _, err := writeIfAbsent(ctx, result.Schema, catalog.Schema()); err != nil {
		return err
	}
	return artifact.WriteFile(a.catalog, text)
}

// writeIfAbsent overwrites nothing. Its result is written, unchanged, or kept if the file differs.
func writeIfAbsent(ctx context.Context, path string, text []byte) (string, error) {
	if !exists(path) {
		return "written", artifact.WriteFile(path, text)
	}
	if old, _ := textfile.Read(path, 1<<20); bytes.Equal(old, text) {
		return "unchanged", nil
	}
	progress.Warnf(ctx, "kept %s, which differs from what nodekiln would write; "+
		"to get that, move it away and run this again", path)
	return "kept", nil
}

// printMigration lists, under each reason, the variables and their files.
func printMigration(w io.Writer, result migrate.Result) {
	section := func(title string, lines []string) {
		if len(lines) > 0 {
			fmt.Fprintf(w, "%s:\n  %s\n\n", title, strings.Join(lines, "\n  "))
		}
	}
	var left []string
	for rest := result.Left; len(rest) > 0; {
		first := rest[0]
		left = slice.AppendNew(left, first.Reason+":")
		var files []string
		for ; len(rest) > 0 && rest[0].Reason == first.Reason && rest[0].Variable == first.Variable; rest = rest[1:] {
			files = append(files, rest[0].File)
		}
		switch {
		case first.Variable == "":
			left = append(left, "  "+strings.Join(files, ", "))
		case len(files) > 3:
			left = append(left, fmt.Sprintf("  %s (%s and %d more)", first.Variable, files[0], len(files)-1))
		default:
			left = append(left, fmt.Sprintf("  %s (%s)", first.Variable, strings.Join(files, ", ")))
		}
	}
	section("Images", result.Images)
	section("Assumed", result.Assumed)
	section("Not carried over", left)
}

// workflows are those that init is to write.
type workflows struct {
	system  workflow.System
	top     string
	keyless bool
	files   []workflow.File
}

// prepareWorkflows finds every mistake before anything is written. Without --ci there are no files.
func (a *app) prepareWorkflows(ctx context.Context, system, signing string) (w workflows, _ error) {
	switch w.system = workflow.System(system); {
	case !a.given("ci") && a.given("signing"):
		return w, usagef("--signing is about workflows; give --ci github too")
	case !a.given("ci"):
		return w, nil
	case w.system != workflow.GitHub && w.system != workflow.GitLab:
		return w, usagef("there are no workflows for --ci %q; use github or gitlab", system)
	case w.system == workflow.GitLab && signing == "keyless":
		return w, usagef("GitLab's jobs sign with a key, which may be in Vault or OpenBao; leave out --signing")
	case a.given("signing") && signing != "key" && signing != "keyless":
		return w, usagef("--signing is %q; use key or keyless", signing)
	}
	top, within, err := workflow.Locate(a.catalog)
	if err != nil {
		return w, err
	}
	tag, pinned := w.system.Installable(version())
	hasKey := w.system == workflow.GitLab || exists(filepath.Join(top, "cosign.pub"))
	w.top, w.keyless = top, signing == "keyless" || signing == "" && !hasKey
	w.files, err = workflow.Render(workflow.Site{System: w.system, Catalog: within, Version: tag, Keyless: w.keyless})
	if err != nil {
		return w, release.Usage(err)
	}
	if !pinned {
		progress.Warnf(ctx, "this nodekiln is no release, so the workflows install @%s; put a version there", tag)
	}
	if w.system != workflow.GitLab {
		return w, nil
	}
	// A repository's own pipeline is not ours to edit.
	root := filepath.Join(top, workflow.GitLabRoot)
	if text, _ := textfile.Read(root, 1<<20); !exists(root) {
		w.files = append(w.files, workflow.File{Path: workflow.GitLabRoot, Text: []byte(workflow.GitLabInclude)})
	} else if !bytes.Contains(text, []byte(workflow.GitLabJobs)) {
		progress.Warnf(ctx, "%s stays as it is; add `local: %s` to its include", root, workflow.GitLabJobs)
	}
	return w, nil
}

// writtenWorkflow is one file of init --ci.
type writtenWorkflow struct {
	File   string `json:"file"`
	Result string `json:"result"`
}

func (w workflows) write(ctx context.Context) (written []writtenWorkflow, _ error) {
	here, _ := os.Getwd()
	for _, file := range w.files {
		path := filepath.Join(w.top, file.Path)
		if near, err := filepath.Rel(here, path); err == nil && filepath.IsLocal(near) {
			path = near
		}
		result, err := writeIfAbsent(ctx, path, file.Text)
		if err != nil {
			return nil, err
		}
		written = append(written, writtenWorkflow{path, result})
	}
	return written, nil
}

func (w workflows) print(out io.Writer, written []writtenWorkflow) {
	for _, file := range written {
		row(out, file.File, file.Result)
	}
	fmt.Fprintln(out, "To start the workflows, run `nodekiln lock`, commit the files, and set in the repository:")
	row(out, "  variables", "NODEKILN_CHANNEL, NODEKILN_CLOUDS, or both")
	if w.system == workflow.GitLab {
		row(out, "  files", "COSIGN_KEY from `nodekiln keygen`; CLOUDS_YAML for the clouds")
		row(out, "  secrets", "COSIGN_PASSWORD; AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for the channel")
		row(out, "", "NODEKILN_PUSH_TOKEN for the merge request")
		fmt.Fprintln(out, "They need a runner with the tag nodekiln, and a daily pipeline schedule.")
		return
	}
	row(out, "  secrets", "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for the channel; CLOUDS_YAML for the clouds")
	if w.keyless {
		fmt.Fprintln(out, "They sign with no key, which puts the repository's name in Sigstore's public log.")
	} else {
		row(out, "", "COSIGN_KEY and COSIGN_PASSWORD from `nodekiln keygen`; commit cosign.pub, and never cosign.key")
	}
}
