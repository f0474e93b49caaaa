package catalog

import (
	"cmp"
	"path"
	"slices"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

var addon = refine(object(
	required("name", "calico", "What messages call the add-on, and a chart's release name.",
		label("an add-on's name"), func(a *Addon, name string) { a.Name = name }),
	optional("manifest", "A URL, or a file or folder relative to the catalog.",
		refine(line, urlOrPath), func(a *Addon, place string) { a.Manifest = place }),
	optional("chart", "In place of manifest, a Helm chart: a folder or archive relative to the catalog, an "+
		"archive's URL, an oci:// reference, or a name in repository.",
		line, func(a *Addon, chart string) { a.Chart = chart }),
	optional("repository", "The URL of the Helm repository that has the chart.",
		serverURL, func(a *Addon, url string) { a.Repository = url }),
	optional("version", "The version of a chart from a repository or a registry.",
		word(`^v?[0-9]+\.[0-9]+\.[0-9]+([-+][0-9A-Za-z.+-]+)?$`, "a chart's version",
			"give an exact one, such as 1.18.4", itself),
		func(a *Addon, version string) { a.Version = version }),
	optional("values", "Files of values for the chart, relative to the catalog.",
		list(hostPath), func(a *Addon, files []string) { a.Values = files }),
	optional("namespace", "The namespace of objects that name none. Default: kube-system.",
		word(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`, "a namespace",
			"use lower-case letters, digits and inner hyphens", fold),
		func(a *Addon, namespace string) { a.Namespace = namespace }),
), completeAddon)

func completeAddon(v value, a Addon) (Addon, bool) {
	a.Namespace = cmp.Or(a.Namespace, "kube-system")
	name, registry := quote(a.Name), strings.HasPrefix(a.Chart, "oci://")
	versioned := registry || a.Repository != ""
	switch {
	case (a.Manifest == "") == (a.Chart == ""):
		return a, v.fail(name+" needs either manifest or chart", "give exactly one of them")
	case a.Manifest != "" && (a.Repository != "" || a.Version != "" || a.Values != nil):
		return a, v.fail(name+" is a manifest, which takes no repository, version or values",
			"remove them, or give a chart")
	case a.Repository != "" && strings.Contains(a.Chart, "/"):
		return a, v.fail(name+" has a repository, so its chart must be a plain name",
			"write it as in `chart: cilium`, or remove the repository")
	case registry && strings.Contains(a.Chart, "@"):
		return a, v.fail(name+" has credentials or a digest in its chart", "remove them; the lock pins the digest")
	case versioned && a.Version == "":
		return a, v.fail(name+" needs a version", "give the chart's exact version")
	case !versioned && a.Version != "":
		return a, v.fail(name+" has a version, but no repository to look it up in",
			"add the repository, or remove the version")
	case a.Chart == "" || versioned:
		return a, true
	}
	chart, ok := urlOrPath(v, a.Chart)
	a.Chart = chart
	return a, ok
}

func urlOrPath(v value, text string) (string, bool) {
	if urlScheme.MatchString(text) {
		return webURL(v, text)
	}
	return resolvePath(v, text)
}

var pathPattern = refine(line, func(v value, text string) (string, bool) {
	_, err := path.Match(text, "")
	return path.Clean(text), err == nil && path.IsAbs(text) ||
		v.fail(quote(text)+" is not a full path or a pattern of one", "start with /, as in /opt/vendor/bin/*")
})

var kubeletArg = word(`^--[a-z0-9][a-z0-9-]*=[A-Za-z0-9_.,:=/@+%<-]*$`, "a kubelet flag",
	"write it as in --node-ip=0.0.0.0, with no spaces or quotes", itself)

// suites are those that the catalog names, or else the default ones.
func (t Testing) suites() []string {
	switch {
	case t.Named != nil:
		return slices.Clone(t.Named)
	case t.Addons != nil:
		return []string{artifact.BaseSuite, artifact.ExternalCloudSuite, artifact.AddonsSuite}
	}
	return []string{artifact.BaseSuite, artifact.ExternalCloudSuite}
}

var runner = enum(slice.Map(artifact.Runners(), artifact.Runner.String)...)

var runners = convert(filled(list(runner), "name a runner, or remove the key"),
	func(names []string) []artifact.Runner {
		return artifact.InOrder(slice.Map(names, func(name string) artifact.Runner { return artifact.Runner(name) }))
	})

// Runners returns those whose passes the gate demands.
func (img Image) Runners() []artifact.Runner {
	if img.Testing.Runners == nil {
		return []artifact.Runner{artifact.QEMU}
	}
	return img.Testing.Runners
}

// Owed returns the suites that the image must pass, each under the name that its runner records.
func (img Image) Owed() []string { return artifact.Owed(img.Runners(), img.Smoke) }

// checkRunners refuses a required suite that none of the runners has: nothing would ever test it.
func (d draft) checkRunners(r *report) {
	t := d.testing
	required := t.suites()
	if t.Addons != nil && slices.Contains(required, artifact.ExternalCloudSuite) { // which installs them
		required = slice.AppendNew(required, artifact.AddonsSuite)
	}
	for _, suite := range required {
		runs := func(on artifact.Runner) bool { return slices.Contains(on.Suites(), suite) }
		if len(t.Runners) == 0 || slices.ContainsFunc(t.Runners, runs) {
			continue
		}
		able := slice.Map(slice.Filter(artifact.Runners(), runs), artifact.Runner.String)
		advice := "add " + strings.Join(able, " or ")
		switch {
		case suite == artifact.AddonsSuite && t.Addons != nil:
			advice += ", or remove the addons and let the runner capo test them in the site's own cluster"
		case suite != artifact.BaseSuite:
			advice += ", or list the suites under smoke without it"
		}
		r.add(d.lines["smoke_runners"], "smoke_runners: none of them can run the required suite "+quote(suite), advice)
	}
}

// clone returns settings that share nothing with t, and have no rule for a scan that is off.
func (t Testing) clone() Testing {
	t = Testing{slices.Clone(t.Addons), slices.Clone(t.CPUAllow), slices.Clone(t.KubeletArgs), slices.Clone(t.Named),
		slices.Clone(t.Runners), t.Scan, slices.Clone(t.Checks)}
	if !t.Scan.On {
		t.Scan = Scan{}
	}
	for i, a := range t.Addons {
		t.Addons[i].Values = slices.Clone(a.Values)
	}
	return t
}
