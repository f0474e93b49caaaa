package glance

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/Masterminds/semver/v3"

	"github.com/nodekiln/nodekiln/internal/artifact"
)

// Listed is one of our images in a cloud.
type Listed struct {
	Cloud      string            `json:"cloud"`
	ID         string            `json:"id"`
	Name       string            `json:"name"`
	State      artifact.State    `json:"state"`
	Kubernetes string            `json:"kubernetes"`
	OS         string            `json:"os"`
	Variant    string            `json:"variant"`
	CPU        string            `json:"cpu"`
	Visibility Visibility        `json:"visibility"`
	Hidden     bool              `json:"hidden"`
	Status     string            `json:"status"`
	Size       int64             `json:"size"`
	SHA256     string            `json:"sha256"`
	Smoke      string            `json:"smoke"` // passed, waived, or empty before promotion
	Created    time.Time         `json:"created"`
	MinDisk    int64             `json:"min_disk"`
	MinRAM     int64             `json:"min_ram"`
	Tags       []string          `json:"tags"`
	Properties map[string]string `json:"properties"`
}

// List returns our images, hidden ones too: by Kubernetes version, by name, and then newest first.
func (c *Cloud) List(ctx context.Context) ([]Listed, error) {
	records, err := c.all(ctx, "tag", managedTag)
	if err != nil {
		return nil, c.blame(err)
	}
	slices.SortFunc(records, func(a, b record) int {
		return cmp.Or(a.kubernetes().Compare(b.kubernetes()), cmp.Compare(a.Name, b.Name), newestFirst(a, b))
	})
	images := []Listed{}
	for _, r := range records {
		if p := r.Properties; r.ours(c.project) {
			images = append(images, Listed{
				Cloud: c.name, ID: r.ID, Name: r.Name, State: r.state(),
				Kubernetes: strings.TrimPrefix(p["kube_version"], "v"), OS: p["os_distro"] + "-" + p["os_version"],
				Variant: p[propVariant], CPU: p[propCPU], Visibility: r.Visibility, Hidden: r.Hidden, Status: r.Status,
				Size: r.Size, SHA256: r.sha256(), Smoke: p[propSmoke], Created: r.Created,
				MinDisk: r.MinDisk, MinRAM: r.MinRAM, Tags: sortedSet(r.Tags), Properties: p,
			})
		}
	}
	return images, nil
}

func (r record) kubernetes() *semver.Version {
	if version, err := semver.NewVersion(r.Properties["kube_version"]); err == nil {
		return version
	}
	return new(semver.Version)
}
