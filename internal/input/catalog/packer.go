package catalog

import (
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// The values of the setting builder.
const (
	nativeBuilder = "nodekiln"
	packerBuilder = "packer"
)

// Packer says how a site's own template makes the disk.
type Packer struct {
	Template  string // a file, or a folder of HCL2 files
	Dir       string // where Packer runs; empty: in the template's folder
	VarFiles  []string
	Variables map[string]string
	Only      string   // the build to run, in a template that has several
	Artifact  string   // a pattern for the disk's file name, in a build that leaves several
	Watch     []string // further files and folders that the disk depends on
	Allow     []string // paths in the disk that the inspection is to accept
	Force     bool
	Timeout   time.Duration
}

var packerKeys = object(
	replaces("template", "An HCL2 or legacy JSON template, or a folder of HCL2 files, relative to the catalog.",
		hostPath, func(d *draft) *string { return &d.packer.Template }),
	replaces("dir", "The folder that Packer runs in. Default: the template's.",
		hostPath, func(d *draft) *string { return &d.packer.Dir }),
	adds("var_files", "The site's variable files, in order. The release's variables override them.",
		hostPath, itself, func(d *draft) *[]string { return &d.packer.VarFiles }),
	merges("variables", "Further variables. They override the release's.",
		dictionary(refine(variableName, unreserved), verbatim),
		func(d *draft) *map[string]string { return &d.packer.Variables }),
	replaces("only", "The build to run, as Packer's -only takes it. Default: all.",
		line, func(d *draft) *string { return &d.packer.Only }),
	replaces("artifact", "A pattern for the disk's file name, such as *.qcow2, if the build leaves several disks.",
		namePattern, func(d *draft) *string { return &d.packer.Artifact }),
	adds("watch", "Files and folders that the template uses, such as scripts. A change in one builds the image again.",
		hostPath, itself, func(d *draft) *[]string { return &d.packer.Watch }),
	adds("allow", "Paths or patterns in the disk that are meant to be there, although the inspection would "+
		"refuse them, and systemd units that may fail.",
		allowance, itself, func(d *draft) *[]string { return &d.packer.Allow }),
	replaces("force", "Gives Packer -force, so that it replaces what an earlier build left. Default: false.",
		boolean, func(d *draft) *bool { return &d.packer.Force }),
	replaces("timeout", "How long Packer may take, as in 90m. Default: 4h.",
		duration, func(d *draft) *time.Duration { return &d.packer.Timeout }),
)

var variableName = word(`^[A-Za-z_][A-Za-z0-9_-]*$`, "a variable's name", "use letters, digits, _ and -", itself)

func unreserved(v value, name string) (string, bool) {
	return name, !strings.HasPrefix(name, "nodekiln_") ||
		v.fail(quote(name)+" starts with nodekiln_, which is kept for what the lock says", "choose another name")
}

var namePattern = refine(line, func(v value, pattern string) (string, bool) {
	_, err := path.Match(pattern, "")
	return pattern, err == nil && !strings.Contains(pattern, "/") ||
		v.fail(quote(pattern)+" is not a pattern for a file's name", `write it with no folder, as in "*.qcow2"`)
})

// packerOf is nil for an image that nodekiln builds itself.
func (d draft) packerOf() *Packer {
	if d.builder != packerBuilder {
		return nil
	}
	p := d.packer
	p.VarFiles, p.Watch, p.Allow = slices.Clone(p.VarFiles), slices.Clone(p.Watch), slices.Clone(p.Allow)
	p.Variables = maps.Clone(p.Variables)
	return &p
}

// warnOfPacker names the settings that have no effect under an image's builder.
func (d draft) warnOfPacker(r *report) {
	if d.builder == "" && d.packer.Template != "" {
		r.add(d.lines["template"], "the Packer template is not used",
			"add `builder: packer`, or `builder: nodekiln` to say that this is meant")
	}
	if d.builder != packerBuilder {
		return
	}
	for _, name := range []string{"apt_repositories", "ca_certificates", "files", "hooks", "registry_mirrors",
		"sysctls", "modules", "datasources", "disk_size", "format", "compression",
		"ntp_servers", "proxy", "kubelet", "storage"} {
		if line, given := d.lines[name]; given {
			r.add(line, name+" has no effect on the images that Packer builds",
				"leave it to the template, or to its variables")
		}
	}
}

// allowance is a value of `adopt --allow`.
var allowance = refine(line, func(v value, text string) (string, bool) {
	return path.Clean(text), artifact.CheckAllow(text) == nil ||
		v.fail(quote(text)+" is not a full path, a unit's name or a pattern of one",
			"write it as in /opt/vendor/bin/* or ssh-keygen.service")
})
