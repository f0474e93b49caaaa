package operate

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/grype"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/vuln"
	"github.com/nodekiln/nodekiln/internal/store/channel"
	"github.com/nodekiln/nodekiln/internal/store/glance"
)

// ScanRule is a follower's own. It goes by the signed SBOM and today's database, whatever the publisher has scanned.
type ScanRule struct {
	vuln.Rule
	// Own, if it is set, takes the place of the exceptions that were published with each image.
	Own *vuln.Exceptions

	// grype is opened for the first image that needs it, so that its failure holds up no revocation.
	opening sync.Once
	scanner *grype.Scanner
	lack    error
}

// judge scans a channel's build. The signed index vouches for each file.
func (s *Sync) judge(ctx context.Context, e channel.Entry) (scan vuln.Scan, _ error) {
	rule := s.Scan
	if rule.opening.Do(func() { rule.scanner, rule.lack = grype.Open(ctx, s.Cache) }); rule.lack != nil {
		return scan, rule.lack
	}
	text, err := s.Channel.ReadEvidence(ctx, e, artifact.SBOMFile)
	if err != nil {
		return scan, fmt.Errorf("its SBOM cannot be had: %w", err)
	}
	bill, err := evidence.ReadSBOM(text)
	if err != nil {
		return scan, fmt.Errorf("its SBOM %w", err)
	}
	if scan, err = rule.scanner.Judge(ctx, e.Identity, e.SHA256, bill); err != nil {
		return scan, err
	}
	if rule.Own != nil {
		scan.Excuse(*rule.Own)
		return scan, nil
	}
	published, err := vuln.PublishedExceptions(s.Channel.ReadEvidence(ctx, e, artifact.ExceptionsFile))
	scan.Excuse(published)
	return scan, err
}

// checkScan holds an image to the follower's rule, if there is one, before any of it is downloaded.
func (r *cloudRun) checkScan(ctx context.Context, s share) error {
	if r.Scan == nil {
		return nil
	} else if s.Unsigned {
		return errors.New("--scan needs an SBOM, and a mirror has none; follow a channel, or leave --scan out")
	}
	scan, err := s.scan()
	if err == nil {
		err = r.Scan.Check(scan, time.Now())
	}
	refusal, refused := errors.AsType[*vuln.Refusal](err)
	if err == nil {
		return nil
	} else if !refused {
		return fmt.Errorf("--scan: %w", err)
	}
	err = fmt.Errorf("%w\ntell its publisher, or accept one for a time in --scan-exceptions", err)
	usable := slice.Filter(r.inventory.Images(), func(img glance.Listed) bool { return img.State == artifact.Usable })
	listed := artifact.Instead(s.Identity, usable, func(img glance.Listed) artifact.Identity { return img.Identity })
	if listed.SHA256 == "" {
		return err
	}
	theirs, unjudged := vuln.Scan{}, errors.New("the channel has no SBOM of it")
	if e, ok := slice.Find(r.index.Images, func(e channel.Entry) bool { return e.SHA256 == listed.SHA256 }); ok {
		theirs, unjudged = r.judge(ctx, e)
	}
	return fmt.Errorf("%w\n%s's build %.12s stays listed, and %s",
		err, listed.Name, listed.SHA256, refusal.Shared(theirs, unjudged))
}
