package glance

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/google/uuid"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/capi"
	"github.com/nodekiln/nodekiln/internal/client/openstack"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/image/driver"
)

// Census is which builds a cloud has, and which servers run them.
type Census struct {
	Images []Sighting
	// Untraced are the servers that may run a node image, although none of Images is theirs.
	Untraced []Server
	// Others are the remaining servers.
	Others []Server
	// Limits say what could not be seen.
	Limits []string

	foreign []string // the names of the project's listed node images that hold no build of nodekiln's
}

// Sighting is an image that holds one of nodekiln's builds.
type Sighting struct {
	Listed
	// Relation says what the image is, unless it is our project's own record of the build.
	Relation string
	Servers  []Server
}

// Server is one of Nova's, with what Keystone and the management clusters add.
type Server struct {
	openstack.Instance
	Cloud       string `json:"cloud"`
	ProjectName string `json:"project_name,omitempty"`
	Cluster     string `json:"cluster,omitempty"` // NAMESPACE/NAME
	Kubeconfig  string `json:"kubeconfig,omitempty"`
	// Doubt says why the image of one that is untraced tells nothing.
	Doubt string `json:"doubt,omitempty"`

	isNode bool // as a bastion is not
}

// Holdings is Census with no question about servers. It leaves out what only an admin's role shows.
func (c *Cloud) Holdings(ctx context.Context) (Census, error) {
	census, err := c.censusOf(ctx, nil, !c.Admin())
	if names := slice.SortedSet(census.foreign); len(names) > 0 {
		const most = 10
		census.Limits = []string{fmt.Sprintf("node images that are not nodekiln's have no SBOM, and are not judged "+
			"(%d): %.100q", len(names), names[:min(len(names), most)])}
	}
	return census, err
}

func (c *Cloud) censusOf(ctx context.Context, servers []Server, allSeen bool) (Census, error) {
	records, err := c.recordsFor(ctx, servers)
	return count(view{cloud: c.name, project: c.project, records: records}, servers, allSeen), c.blame(err)
}

// Census asks Glance, Nova and the management clusters. With an error, it still has what those did tell.
func (c *Cloud) Census(ctx context.Context, m capi.Management) (Census, error) {
	// Servers come first, so that one made meanwhile does not seem to lack its image.
	references, unread := m.References(ctx)
	u := c.Servers(ctx)
	u.Fail("CAPO's machines", unread)
	census, err := c.censusOf(ctx, c.describeServers(ctx, u.Instances, references), true)
	if err != nil {
		return Census{}, err
	}
	if census.Limits = u.Warnings; len(u.OwnOnly) > 0 {
		census.Limits = append(census.Limits, fmt.Sprintf("this user cannot see other projects' %s; "+
			"an admin's credentials show them", strings.Join(u.OwnOnly, " or ")))
	}
	if len(u.Failed) > 0 {
		err = errors.New(strings.Join(u.Failed, "; "))
	}
	return census, c.blame(err)
}

// describeServers adds a cluster's machine that Nova did not show, since that may be in another project.
func (c *Cloud) describeServers(
	ctx context.Context, instances []openstack.Instance, references []driver.Reference,
) (servers []Server) {
	var names map[string]string
	if len(instances) > 0 {
		names = c.ProjectNames(ctx)
	}
	at := map[string]int{}
	add := func(i openstack.Instance) {
		if _, seen := at[i.ID]; !seen { // regions may share a service
			at[i.ID] = len(servers)
			servers = append(servers, Server{Instance: i, Cloud: c.name, ProjectName: names[i.Project]})
		}
	}
	for _, i := range instances {
		add(i)
	}
	for _, r := range slice.Filter(references, func(r driver.Reference) bool { return r.Server != "" }) {
		add(openstack.Instance{ID: r.Server, Name: r.Name, Images: []string{r.Image.ID}})
		s := &servers[at[r.Server]]
		if s.isNode = s.isNode || r.Kind == "OpenStackMachine"; len(r.Clusters) > 0 {
			s.Cluster, s.Kubeconfig = r.Namespace+"/"+r.Clusters[0], r.Kubeconfig
		}
	}
	return servers
}

// recordsFor returns nodekiln's records, our project's other images, and each that one of the servers has.
func (c *Cloud) recordsFor(ctx context.Context, servers []Server) ([]record, error) {
	v, err := c.marked(ctx)
	if err != nil {
		return nil, err
	}
	own, err := c.listed(ctx, "owner", c.project)
	if err != nil {
		return nil, err
	}
	records, asked := merge(v.records, own), map[string]bool{"": true}
	for _, r := range records {
		asked[r.ID] = true
	}
	for _, s := range servers {
		for _, id := range s.Images {
			if asked[id] || uuid.Validate(id) != nil {
				continue
			}
			asked[id] = true
			if r, err := c.getAsItIs(ctx, id); err == nil {
				records = append(records, r)
			} else if !errors.Is(err, errGone) && status(err) != http.StatusForbidden {
				return nil, err
			}
		}
	}
	return records, nil
}

// count takes other projects' images that no server runs if they are public or, with allSeen, in any case.
func count(v view, servers []Server, allSeen bool) (census Census) {
	users, inGlance, traced := map[string][]Server{}, map[string]bool{}, map[string]bool{}
	for _, s := range servers {
		for _, id := range slice.Distinct(s.Images) {
			users[id] = append(users[id], s)
		}
	}
	for _, r := range slices.SortedFunc(slices.Values(v.records), newestFirst) {
		inGlance[r.ID] = true
		s := v.sighting(r)
		forNodes := r.Properties["kube_version"] != "" || driver.MentionsKubernetes(r.Name)
		if s.SHA256 == "" && forNodes && r.Status == statusActive && v.finds(r) {
			census.foreign = append(census.foreign, r.Name)
		}
		offered := r.ours(r.Owner) && (allSeen || v.finds(r)) ||
			r.Owner == v.project && (r.ours(v.project) || r.sha256() == "")
		if s.Servers = users[r.ID]; s.SHA256 != "" && (s.Servers != nil || offered && r.stored()) {
			census.Images = append(census.Images, s)
			for _, server := range s.Servers {
				traced[server.ID] = true
			}
		}
	}
	// Glance's own IDs are random, and those that nodekiln chooses are not.
	wasOurs := func(id string) bool {
		parsed, err := uuid.Parse(id)
		return err == nil && parsed.Version() == 5 && !inGlance[id]
	}
	for _, s := range servers {
		switch {
		case traced[s.ID] || s.Status == "" && !s.isNode:
			continue
		case s.Status == "": // only a cluster knows of it
			s.Cloud, s.Doubt = "", "in another cloud or project"
		case len(s.Images) == 0:
			s.Doubt = "on a volume that cannot be seen"
		case slices.ContainsFunc(s.Images, wasOurs):
			s.Doubt = "deleted, or not visible"
		case s.isNode:
			s.Doubt = "not known as nodekiln's"
		default:
			census.Others = append(census.Others, s)
			continue
		}
		census.Untraced = append(census.Untraced, s)
	}
	return census
}

// sighting has no SHA-256 for an image that has nothing to do with nodekiln.
func (v view) sighting(r record) Sighting {
	s := Sighting{Listed: list(v.cloud, []record{r})[0]}
	tag, copied := slice.Find(r.Tags, func(tag string) bool { return strings.HasPrefix(tag, artifact.CopyTag) })
	switch {
	case r.ours(v.project):
	case r.ours(r.Owner):
		s.Relation = "project " + r.Owner + "'s"
	case copied:
		s.SHA256, s.State, s.Relation = strings.TrimPrefix(tag, artifact.CopyTag), "", "ORC's copy"
	default: // it has inherited the properties
		s.State, s.Relation = "", "a snapshot or copy"
	}
	return s
}
