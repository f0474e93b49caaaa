package driver

import (
	"fmt"
	"regexp"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// Survey is all that one project can see of a cloud's images and Magnum templates.
type Survey struct {
	Cloud, Project string
	Admin          bool
	Images         []Image
	Templates      []Template // for Kubernetes
	// Magnum is set if the cloud has that service, and Unanswered if it failed to list the templates.
	Magnum     bool
	Unanswered error
	// References are those of the management clusters that were named, but for any that Unread tells of.
	References []Reference
	Unread     error
	// Projects gives that of each server that we can see, by its ID. It is nil if that is not known.
	Projects map[string]string
}

// Image is any image in Glance.
type Image struct {
	Record
	Owner, Status, Visibility string
	Hidden                    bool
	// Listed means that our project's plain listing has it, and so a lookup by name.
	Listed bool
	// Fallback means that it is hidden under its name, where openstacksdk looks if that listing has no such image.
	Fallback bool
	// VirtualSize is 0 where Glance does not know it.
	Size, VirtualSize int64
	Tags              []string
	State             artifact.State // empty unless nodekiln manages it, for whichever project
	// Copy is set if ORC has downloaded it for `export orc`. It is Revoked with its original.
	Copy bool

	// The rest is about nodekiln's images. One that is not usable goes by an Alias in Glance, or else is Misnamed.
	Alias              string
	Misnamed, Untagged bool
	Revoked            string // the reason
	Users, Doubt       string // of a revoked one: what uses it, and why that is not known
	Unfetchable        error  // why other projects cannot fetch the certificate of Glance's own signature
}

// Template is a cluster template of Magnum, with the keys of its API.
type Template struct {
	ID      string `json:"uuid"`
	Name    string `json:"name"`
	Project string `json:"project_id"`
	Image   string `json:"image_id"`       // an ID or a name
	KubeTag string `json:"-"`              // one of its labels
	Distro  string `json:"cluster_distro"` // as Magnum noted it
	Driver  string `json:"driver"`         // the same; older releases have none
	Public  bool   `json:"public"`
}

// Repair is the edits of one image that leave no room for doubt.
type Repair struct {
	Cloud   string `json:"cloud"`
	ImageID string `json:"image_id"`
	Name    string `json:"name"`
	Edits   []Edit `json:"edits"`
}

// Edit sets a property, or a field such as min_disk. From is empty for one that is missing.
type Edit struct {
	Property string `json:"property"`
	From     string `json:"from"`
	To       string `json:"to"`
}

func (e Edit) String() string {
	if e.From == "" {
		return fmt.Sprintf("%s = %q (was missing)", e.Property, e.To)
	}
	return fmt.Sprintf("%s = %q (was %q)", e.Property, e.To, e.From)
}

var kubeWord = regexp.MustCompile(`(?i)(^|[^a-z])(kube|kubernetes|k8s|capi|cluster-?api)(v\d|[^a-z]|$)`)

// MentionsKubernetes reports whether an image's name has a word for Kubernetes or Cluster API.
func MentionsKubernetes(name string) bool { return kubeWord.MatchString(name) }
