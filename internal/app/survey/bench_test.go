package survey_test

import (
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/app/survey"
	"github.com/nodekiln/nodekiln/internal/client/grype"
	"github.com/nodekiln/nodekiln/internal/image/affected"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/evidence"
	"github.com/nodekiln/nodekiln/internal/image/inventory"
	"github.com/nodekiln/nodekiln/test/advisory"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/madeup"
)

// fleet writes images whose SBOMs are as large as the lab's. Each package has one of ten versions.
func fleet(b *testing.B, images int) (out string) {
	out = b.TempDir()
	for n := range images {
		img := madeup.Image("debian-13", fmt.Sprint("1.34.", n), madeup.Raw(fmt.Append(nil, n)))
		inv := madeup.Node{Runc: fmt.Sprint("1.3.", n%10)}.Install(&img)
		version := fmt.Sprint("1.0.", n*10/images)
		for i := range 230 {
			img.Inputs.Packages = append(img.Inputs.Packages, artifact.Package{Name: fmt.Sprint("package", i), Version: version, Arch: "amd64", SHA256: img.SHA256})
		}
		inv.Packages = append(inv.Packages, madeup.Inventory(img).Packages[2:]...)
		for i := range 2200 {
			inv.Packages = append(inv.Packages, inventory.Package{Kind: inventory.Go, Name: fmt.Sprint("example.org/modules/module", i%440),
				Version: "v" + version, Place: inventory.Place{Image: "registry.k8s.io/program:v" + img.Kubernetes, Path: fmt.Sprint("/usr/local/bin/program", i/440)}})
		}
		expect.OK(b, evidence.Commit(artifact.In(out, img.Name), img, inv))
	}
	return out
}

// cpu is that of this process and of the scanners that it has run.
func cpu(b *testing.B) (spent time.Duration) {
	for _, who := range []int{syscall.RUSAGE_SELF, syscall.RUSAGE_CHILDREN} {
		var usage syscall.Rusage
		expect.OK(b, syscall.Getrusage(who, &usage))
		spent += time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	return spent
}

func Benchmark300Images(b *testing.B) {
	sources := survey.Sources{Out: fleet(b, 300)}
	scanner := advisory.ForGrype(b, time.Now(), advisory.Advisory{Name: "runc", Kind: inventory.Go, Package: advisory.Runc, Fixed: "1.3.3"})
	scanner.Use(b)
	b.Run("grype on one image", func(b *testing.B) {
		sbom, err := os.ReadFile(artifact.In(sources.Out, "debian-13-kube-v1.34.0").File(artifact.SBOMFile))
		expect.OK(b, err)
		began := cpu(b)
		for b.Loop() {
			expect.Equal(b, "findings", len(scanner.Scan(b, sbom)), 1)
		}
		b.ReportMetric((cpu(b)-began).Seconds()/float64(b.N), "cpu-s/op")
		b.ReportMetric(float64(len(sbom)>>10), "KiB/SBOM")
	})
	for name, text := range map[string]string{"package": "runc<1.3.3", "advisory": "MADE-UP-runc"} {
		b.Run(name, func(b *testing.B) {
			q, err := affected.Parse(text)
			expect.OK(b, err)
			began := cpu(b)
			for b.Loop() {
				found, err := sources.Gather(b.Context())
				expect.OK(b, err)
				e, err := found.Judge(b.Context(), q, func() (*grype.Scanner, error) { return grype.Open(b.Context(), b.TempDir()) })
				expect.OK(b, err)
				expect.Equal(b, "affected", len(e.With(affected.Affected)), 90)
			}
			b.ReportMetric((cpu(b)-began).Seconds()/float64(b.N), "cpu-s/op")
		})
	}
}
