package release

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/secreturl"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
	"github.com/nodekiln/nodekiln/internal/input/update"
)

// offers returns what the site's commands would make of each part that has a finding with a fix. They come from
// the code of those very commands, and the scanner then judges them, so a remedy is never promised on a guess.
func (p *Pipeline) offers(ctx context.Context, s subject, scan vuln.Scan) (offers []vuln.Offer) {
	if p.catalog == nil {
		return nil
	}
	fixable := slice.Filter(scan.Findings, func(f vuln.Finding) bool { return f.Fixed != "" && f.Part != "" })
	img, unlisted := p.find(s.record.Identity)
	for _, part := range slice.SortedSet(slice.Map(fixable, func(f vuln.Finding) vuln.Part { return f.Part })) {
		switch elsewhere := s.record.Irreplaceable(); {
		case part == vuln.Kubernetes && (elsewhere || unlisted != nil):
		case elsewhere || part == vuln.OS && img.Packer != nil:
			offers = append(offers, cannotTell(part, "another builder makes the disk, so run that again"))
		case unlisted != nil:
			offers = append(offers, cannotTell(part, "the catalog does not have this image, so list it or prune it"))
		case part == vuln.OS:
			offers = append(offers, p.refreshed(ctx, s, img))
		default:
			offers = append(offers, p.patched(ctx, s, img, part)...)
		}
	}
	return offers
}

func cannotTell(part vuln.Part, why string) vuln.Offer {
	note := "there is a fix, which this site may be able to take: " + vuln.OneLine(secreturl.Redact(why), 400)
	return vuln.Offer{Part: part, Else: vuln.Mend{By: vuln.Perhaps, Note: note}}
}

// command is for the catalog at hand.
func (p *Pipeline) command(words string) string {
	if p.config.Catalog != "versions.yaml" {
		words += " --catalog " + host.Quote(p.config.Catalog)
	}
	return "nodekiln " + words
}

// refreshed is the OS after `lock --refresh-os`. What came with a base disk or a hook stays, unless it is replaced.
func (p *Pipeline) refreshed(ctx context.Context, s subject, img catalog.Image) vuln.Offer {
	newest, err := once(p.answers, "os "+lock.SystemKey(img), func() (packages []inventory.Package, _ error) {
		err := progress.Step(ctx, "ask the archives of "+img.OS+" for fixes", func() error {
			old, err := p.lockIfAny()
			if err == nil {
				packages, err = p.newest(p.resolver(), ctx, old, img)
			}
			return err
		})
		return packages, err
	})
	if err != nil {
		return cannotTell(vuln.OS, fmt.Sprintf("try `%s`; the archives could not be asked: %v",
			p.command("lock --refresh-os"), err))
	}
	replaced := map[string]bool{}
	for _, pkg := range s.record.Inputs.Packages {
		replaced[pkg.Name] = pkg.SHA256 != "" // it came from the lock
	}
	for _, pkg := range newest {
		replaced[pkg.Name] = true
	}
	stays := func(pkg inventory.Package) bool { return vuln.PartOf(pkg) == vuln.OS && !replaced[pkg.Name] }
	why := "the site's archives lack the fix, or the catalog pins the package"
	if img.Base.URL != "" {
		why += ", or it came with the base: then name it under packages, or take a newer base"
	}
	return vuln.Offer{
		Part: vuln.OS, Packages: slices.Concat(newest, slice.Filter(s.bill.Packages, stays)),
		Mends: vuln.Mend{By: vuln.Site, Command: p.command("lock --refresh-os")},
		Else:  vuln.Mend{By: vuln.Later, Note: why},
	}
}

// patched is a component, or Kubernetes, as the catalog has it by now, and then as `update` would leave it.
func (p *Pipeline) patched(ctx context.Context, s subject, img catalog.Image, part vuln.Part) (offers []vuln.Offer) {
	installed := s.record.Kubernetes
	if part != vuln.Kubernetes {
		is := func(c artifact.Component) bool { return c.Name == string(part) }
		c, _ := slice.Find(s.record.Inputs.Components, is)
		installed = c.Version
	}
	// A program of another version than the record's was put there by a hook, and would be again.
	at := func(version string) []inventory.Package {
		own := slice.Filter(s.bill.Packages, func(pkg inventory.Package) bool { return vuln.PartOf(pkg) == part })
		for i, pkg := range own {
			if release, _, _ := strings.Cut(pkg.Version, "+"); release == "v"+installed {
				own[i].Version = "v" + version
			}
		}
		return own
	}
	command, version := p.command("update --components"), p.versionIn(p.catalog, img, part)
	already := vuln.Mend{By: vuln.Site, Command: p.command("lock"), Note: "the catalog has " + version + " already"}
	// An image is of one Kubernetes for good. Once the next patch is there, refusing
	// this one would only keep the OS's fixes from the clusters that still run it.
	if part == vuln.Kubernetes {
		command = p.command("update")
		already = vuln.Mend{By: vuln.Successor, Note: "use the image of Kubernetes " + version}
	}
	if version == catalog.Distro {
		return []vuln.Offer{cannotTell(part, "the catalog now takes the distribution's package, so build again")}
	} else if version != installed {
		offers = append(offers, vuln.Offer{Part: part, Packages: at(version), Mends: already})
	}
	next, err := once(p.answers, "update", func() (updated, error) { return p.updated(ctx) })
	if err != nil {
		why := fmt.Sprintf("try `%s`; upstream's releases could not be read: %v", command, err)
		return append(offers, cannotTell(part, why))
	}
	version = p.versionIn(next.catalog, img, part)
	offers = append(offers, vuln.Offer{
		Part: part, Packages: at(version),
		Mends: vuln.Mend{By: vuln.Site, Command: command, Note: fmt.Sprintf("that takes %s %s", part, version)},
		Else: vuln.Mend{By: vuln.Later, Note: "`nodekiln update` would take no release with the fix: " +
			"it is in a newer line or not out yet, or the series is held"},
	})
	for _, c := range next.changes {
		if c.Status == update.ByHand && c.Component == string(part) && c.From == version {
			byHand := cannotTell(part, fmt.Sprintf("put %s %s into the catalog by hand: %s", part, c.To, c.Detail))
			offers = append(offers, vuln.Offer{Part: part, Packages: at(c.To), Mends: byHand.Else})
		}
	}
	return offers
}

// versionIn returns an image's version of a component in a catalog, or the newest Kubernetes of its series.
func (p *Pipeline) versionIn(c *catalog.Catalog, img catalog.Image, part vuln.Part) string {
	if part == vuln.Kubernetes {
		series, _ := slice.Find(c.Series(), func(s catalog.Series) bool { return s.Name == img.Series })
		return series.Versions[len(series.Versions)-1]
	}
	same, _ := p.findIn(c, img.Identity()) // an update drops no image unless it is asked to
	return same.Component(string(part))
}

// updated is the catalog that `update --components` would write, and what would become of each change.
type updated struct {
	catalog *catalog.Catalog
	changes []update.Change
}

func (p *Pipeline) updated(ctx context.Context) (next updated, _ error) {
	u := Update{Wanted: update.Wanted{Components: true}, GitHub: p.config.GitHub}
	err := progress.Step(ctx, "look for upstream's patches", func() error {
		_, upstream, err := p.gitHubClients(u)
		locked, unread := p.lockIfAny()
		if err = errors.Join(err, unread); err != nil {
			return err
		}
		changes, err := p.lag(ctx, upstream, p.catalog, u)
		released := func(before, after []catalog.Image) error { return locked.Released(ctx, p.client, before, after) }
		if err == nil {
			next.catalog, next.changes, err = update.Apply(p.catalog, changes, released)
		}
		return err
	})
	return next, err
}
