package glance

import (
	"testing"

	"github.com/google/uuid"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/openstack"
	"github.com/nodekiln/nodekiln/test/expect"
)

func TestAServerThatCannotBeTracedIsInDoubt(t *testing.T) {
	server := func(name, status string, isNode bool, images ...string) Server {
		return Server{Instance: openstack.Instance{ID: name, Status: status, Images: images}, isNode: isNode}
	}
	plain := uuid.NewString()
	census := count(view{records: []record{{ID: plain}}}, []Server{
		server("hidden volume", "ACTIVE", false), server("blank volume", "ACTIVE", false, ""),
		server("ours once", "ACTIVE", false, uuid.NewSHA1(uuid.NameSpaceURL, nil).String()),
		server("node", "ACTIVE", true, plain), server("bastion", "ACTIVE", false, plain),
		server("node abroad", "", true, uuid.NewString()), server("bastion abroad", "", false, plain),
	}, true)
	id := func(s Server) string { return s.ID }
	expect.Equal(t, "untraced", slice.Map(census.Untraced, id), []string{"hidden volume", "ours once", "node", "node abroad"})
	expect.Equal(t, "others", slice.Map(census.Others, id), []string{"blank volume", "bastion"})
}

func TestTheCensusHasOtherProjectsImages(t *testing.T) {
	v := view{project: "ours", records: []record{{ID: "shared", Owner: "theirs", Status: statusActive, Visibility: Shared,
		Tags: []string{managedTag}, Properties: map[string]string{propSHA256: "a"}}}}
	expect.Equal(t, "images", []int{len(count(v, nil, true).Images), len(count(v, nil, false).Images)}, []int{1, 0})
}
