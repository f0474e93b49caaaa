package smoke

import (
	"context"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
)

// siteChecks are the catalog's own. They end the suite base, so that what they do sways none of its other checks.
func (c *cluster) siteChecks(all []catalog.SiteCheck) []step {
	return in(artifact.BaseSuite, slice.Map(all, func(s catalog.SiteCheck) check {
		limit := stretch(max(s.Timeout, time.Second), c.options.Timeout)
		run := func(ctx context.Context) (string, error) {
			out, err := c.controlPlane().Feed(ctx, siteScript(limit), strings.NewReader(program(s.Run)))
			if err != nil {
				return "", err
			}
			return judgeSiteCheck(out, limit)
		}
		return check{"site-" + s.Name, s.Timeout + time.Minute, run, advice{
			"the node is not as the catalog's check " + s.Name + " expects", "correct the image, or that check"}}
	})...)
}

func program(script string) string {
	if strings.HasPrefix(script, "#!") {
		return script
	}
	return "#!/bin/sh -e\n" + script
}

// siteScript runs its input, and prints the exit status and then the end of the output.
// A hardened image may run nothing from /tmp or /run.
func siteScript(limit time.Duration) string {
	return fmt.Sprintf(`set -e; cd "$(mktemp -d -p "${TMPDIR:-/var/lib}")"; cat >check; chmod +x check; status=0
KUBECONFIG=/etc/kubernetes/admin.conf timeout -k 5 %.0f ./check </dev/null >output 2>&1 || status=$?
echo $status; tail -n 20 output | tail -c 2000`, math.Ceil(limit.Seconds()))
}

func judgeSiteCheck(out string, limit time.Duration) (string, error) {
	status, said, _ := strings.Cut(out, "\n")
	if said = strings.TrimSpace(strings.ToValidUTF8(said, "?")); said != "" {
		said = ": " + said
	}
	switch status {
	case "0":
		return "the command succeeded" + said, nil
	case "124":
		return "", fmt.Errorf("the command did not end within %s%s", limit, said)
	}
	return "", fmt.Errorf("the command exited with %s%s", status, said)
}
