// Package grype runs the site's own grype, with its settings. grype goes on after an error, and then
// reports no vulnerabilities, so an answer counts only if its log has no complaint.
package grype

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/scratch"
	"github.com/nodekiln/nodekiln/internal/base/secreturl"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
)

const (
	program = "grype"
	// timeout leaves room to download and unpack the database.
	timeout = 30 * time.Minute

	databaseAdvice = "run `grype db update`, or with no network, `grype db import FILE`"
)

// Installed says how to get grype, if it is missing.
func Installed() error {
	if _, err := host.Find(program); err != nil {
		return errors.New("grype is not installed, and no scan can be made without it; " +
			"get it from https://github.com/anchore/grype/releases, and put it in your PATH")
	}
	return nil
}

// Scanner is grype with a database that is fit for use. It is safe for concurrent use.
type Scanner struct {
	vuln.Scanner
	cache string
}

// Open has grype bring its database up to date, if its settings say so, and makes sure that it is whole and recent.
// An update that fails is only a warning while the database that is there will do.
func Open(ctx context.Context, cache string) (*Scanner, error) { return open(ctx, cache) }

// OpenAsItIs is Open with no update, for a command that must not wait for a download.
func OpenAsItIs(ctx context.Context, cache string) (*Scanner, error) {
	return open(ctx, cache, noUpdate)
}

func open(ctx context.Context, cache string, env ...string) (*Scanner, error) {
	if err := Installed(); err != nil {
		return nil, err
	}
	s := &Scanner{cache: cache}
	err := progress.Step(ctx, "load grype's database", func() error {
		r, log, err := s.scan(ctx, nil, env...)
		if err != nil {
			return fmt.Errorf("grype has no database that it can use; %s\n%w", databaseAdvice, err)
		}
		for _, complaint := range log.complaints() {
			progress.Warnf(ctx, "grype: %s", complaint)
		}
		s.Scanner, err = r.scanner()
		return err
	})
	return s, err
}

// Match finds the advisories for some packages, which may be those of many images.
func (s *Scanner) Match(ctx context.Context, packages []inventory.Package) (vuln.Matches, error) {
	// Those of a system with no name are a gap already, and grype would only complain of them.
	named := slice.Filter(packages, func(p inventory.Package) bool { return !p.Kind.OfOS() || p.HasSystem() })
	r, log, err := s.scan(ctx, named, noUpdate)
	if err == nil {
		err = log.err()
	}
	if err != nil {
		return vuln.Matches{}, err
	}
	return r.matches(named, log)
}

// Judge is Match for one image.
func (s *Scanner) Judge(ctx context.Context, id artifact.Identity, sha256 string, b evidence.Bill) (vuln.Scan, error) {
	m, err := s.Match(ctx, b.Packages)
	if err != nil {
		return vuln.Scan{}, err
	}
	return m.Judge(id, sha256, b, time.Now()), nil
}

const noUpdate = "GRYPE_DB_AUTO_UPDATE=false"

// scan overrules the settings that would change the form of the report, or what it is a report of.
func (s *Scanner) scan(ctx context.Context, packages []inventory.Package, env ...string) (r report, _ log, _ error) {
	sbom, err := evidence.Merged(packages)
	if err != nil {
		return r, nil, err
	}
	output, log, err := s.run(ctx, sbom, env,
		"--output=json", "--file=", "--fail-on=", "--distro=", "--by-cve=false", "sbom:/dev/stdin")
	if err != nil {
		return r, nil, err
	}
	if err := json.Unmarshal(output, &r); err != nil || r.Matches == nil {
		return r, nil, errors.New("grype has given no report that nodekiln can read; it is tested with grype 0.110")
	}
	return r, log, nil
}

// run is the one way in which grype is started. No setting turns off its checks of the database.
func (s *Scanner) run(ctx context.Context, input []byte, env []string, args ...string) ([]byte, log, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no end after %s", timeout))
	defer cancel()
	work, err := scratch.New(ctx, s.cache, program)
	if err != nil {
		return nil, nil, err
	}
	defer work.Remove()
	if err := os.WriteFile(work.File("input"), input, 0o600); err != nil {
		return nil, nil, err
	}
	stdin, err := os.Open(work.File("input"))
	if err != nil {
		return nil, nil, err
	}
	defer stdin.Close()
	cmd := host.Command(ctx, program, args...)
	cmd.Stdin = stdin
	cmd.Env = append(append(os.Environ(),
		"TMPDIR="+work.Path, "NO_COLOR=1", "GRYPE_CHECK_FOR_APP_UPDATE=false",
		"GRYPE_LOG_FILE="+work.File("log"), "GRYPE_LOG_LEVEL=debug", "GRYPE_LOG_QUIET=false",
		"GRYPE_DB_VALIDATE_AGE=true", "GRYPE_DB_VALIDATE_BY_HASH_ON_START=true",
		"GRYPE_MATCH_GOLANG_ALWAYS_USE_CPE_FOR_STDLIB=true",
	), env...)
	output, failure := host.Output(ctx, cmd)
	text, err := os.ReadFile(work.File("log"))
	log := parseLog(string(text))
	switch complaints := log.complaints(); {
	case failure != nil && len(complaints) > 0 && ctx.Err() == nil:
		return nil, log, errors.New("grype: " + strings.Join(complaints, "\ngrype: "))
	case failure != nil:
		return nil, log, failure
	case len(log) == 0:
		return nil, log, errors.Join(errors.New("grype has kept no log, so its warnings cannot be seen"), err)
	}
	return output, log, nil
}

// log is grype's own.
type log []entry

type entry struct{ level, text string }

var (
	colour    = regexp.MustCompile(`\x1b\[[0-9;]*m`)
	entryHead = regexp.MustCompile(`(?m)^\[\d+\] +([A-Z]+) `)
)

func parseLog(text string) (l log) {
	text = colour.ReplaceAllString(text, "")
	texts := entryHead.Split(text, -1)
	for i, head := range entryHead.FindAllStringSubmatch(text, -1) {
		l = append(l, entry{head[1], strings.TrimSpace(texts[i+1])})
	}
	return l
}

// damage is what grype notes only for its developers. Any error with a Go or Python
// package is among it, after which that package has no advisory at all.
var damage = regexp.MustCompile(
	`^(could not match by package|unable to (find blobValue|fetch metadata|extract severity|parse constraint))`)

// complaints returns the first few warnings and errors, and any damage.
func (l log) complaints() (found []string) {
	const most = 3
	for _, e := range l {
		routine := e.level == "DEBUG" || e.level == "INFO" || e.level == "TRACE"
		if len(found) < most && (!routine || damage.MatchString(e.text)) {
			found = slice.AppendNew(found, vuln.OneLine(secreturl.Redact(e.text), 500))
		}
	}
	return found
}

func (l log) err() error {
	complaints := l.complaints()
	if len(complaints) == 0 {
		return nil
	}
	return fmt.Errorf("grype has met errors, so its result may lack vulnerabilities; if its database is damaged, "+
		"run `grype db delete`, and then %s\ngrype: %s", databaseAdvice, strings.Join(complaints, "\ngrype: "))
}

var noSuchOS = regexp.MustCompile(`^no OS found in the DB .*\bos="?([^@\s]+)@([^.\s"]+)`)

// lacks returns those of the systems of which grype has said, only for its developers, that it knows nothing.
func (l log) lacks(systems []string) (unknown []string) {
	for _, e := range l {
		if named := noSuchOS.FindStringSubmatch(e.text); named != nil {
			unknown = slice.AppendNew(unknown, slice.Filter(systems, func(system string) bool {
				return strings.HasPrefix(system+".", named[1]+"-"+named[2]+".")
			})...)
		}
	}
	return unknown
}

var uncomparable = regexp.MustCompile(`(?s)^match constraint error .*? version=\{?v?(\S+) \(`)

// uncompared returns the versions for which grype has passed over an advisory. It names neither that nor the package.
// Its makers' database has had such ranges, which no site could mend, so they do not fail the scan.
func (l log) uncompared() (versions []string) {
	for _, e := range l {
		if named := uncomparable.FindStringSubmatch(e.text); named != nil {
			versions = slice.AppendNew(versions, named[1])
		}
	}
	return versions
}
