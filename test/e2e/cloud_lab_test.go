//go:build e2e && full

package e2e

import (
	"bufio"
	"context"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2"
	gopenstack "github.com/gophercloud/gophercloud/v2/openstack"
	"github.com/gophercloud/gophercloud/v2/openstack/image/v2/imagedata"
	"github.com/gophercloud/gophercloud/v2/openstack/image/v2/images"

	"github.com/nodekiln/nodekiln/internal/base/poll"
)

// thing has the fields of Nova's and Neutron's objects that the lab's own tests read.
type thing struct {
	ID, Status string
	Floating   string `json:"floating_ip_address"`
	Fixed      []struct {
		Address string `json:"ip_address"`
	} `json:"fixed_ips"`
}

type jsonObject = map[string]any

// makeThing posts an object, and deletes it at the test's end.
func (s *site) makeThing(client *gophercloud.ServiceClient, kind string, body jsonObject) thing {
	s.Helper()
	var answer map[string]thing
	kinds := strings.ReplaceAll(kind, "_", "-") + "s"
	_, err := client.Post(s.Context(), client.ServiceURL(kinds), jsonObject{kind: body}, &answer, //nolint:bodyclose // the library closes it
		&gophercloud.RequestOpts{OkCodes: []int{200, 201, 202}})
	s.check(err)
	url := client.ServiceURL(kinds, answer[kind].ID)
	s.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
		defer cancel()
		_, err := client.Delete(ctx, url, nil) //nolint:bodyclose // the library closes it
		for err == nil {                       // Nova takes its time
			time.Sleep(300 * time.Millisecond)
			_, err = client.Get(ctx, url, new(jsonObject), nil) //nolint:bodyclose // the library closes it
		}
		if !gophercloud.ResponseCodeIs(err, 404) {
			s.Errorf("delete %s: %v", url, err)
		}
	})
	return answer[kind]
}

// thingNamed returns the ID of a flavor or a network.
func (s *site) thingNamed(client *gophercloud.ServiceClient, kinds, name string) string {
	s.Helper()
	var answer map[string][]struct{ ID, Name string }
	_, err := client.Get(s.Context(), client.ServiceURL(kinds), &answer, nil) //nolint:bodyclose // the library closes it
	s.check(err)
	for _, found := range answer[kinds] {
		if found.Name == name {
			return found.ID
		}
	}
	s.Fatalf("the lab's %s lack %s", kinds, name)
	return ""
}

// bareImage uploads a qcow2 file without nodekiln.
func (s *site) bareImage(glance *gophercloud.ServiceClient, path string, properties map[string]string) string {
	s.Helper()
	made, err := images.Create(s.Context(), glance, images.CreateOpts{
		Name: s.Name(), DiskFormat: "qcow2", ContainerFormat: "bare", Properties: properties,
	}).Extract()
	s.check(err)
	s.Cleanup(func() { s.check(images.Delete(context.Background(), glance, made.ID).Err) })
	disk, err := os.Open(path)
	s.check(err)
	defer disk.Close()
	s.check(imagedata.Upload(s.Context(), glance, made.ID, disk).Err)
	return made.ID
}

func sshAnswers(ctx context.Context, address string) error {
	conn, err := (&net.Dialer{Timeout: 3 * time.Second}).DialContext(ctx, "tcp", address+":22")
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(30 * time.Second))
	_, err = bufio.NewReader(conn).ReadString('\n')
	return err
}

const tellsOfItself = `#!/bin/sh
systemctl start ssh
echo "SEEN $(cloud-init query subplatform) $(cat /sys/class/dmi/id/product_name /proc/cmdline | xargs)" \
  "clock $(cat /sys/devices/system/clocksource/clocksource0/current_clocksource)" \
  "$(ls -d /sys/firmware/*| xargs) $(ip -o route | xargs) END" >/dev/ttyS0
`

func TestCloudLabServesGuests(t *testing.T) {
	for _, c := range []struct {
		network, flavor, firmware string
		seen                      []string
	}{
		{"private", "node", "bios", []string{"mitigations=off", "clock tsc", "default via 10.20.0.1 "}},
		{"lab", "stock", "uefi", []string{"OpenStack Nova", "/sys/firmware/efi", "default via 198.51.100.1 "}},
	} {
		t.Run(c.network, func(t *testing.T) {
			s := cloudSiteWithImages(t)
			t.Parallel()
			nova, neutron := s.service("member", gopenstack.NewComputeV2), s.service("member", gopenstack.NewNetworkV2)
			disk := s.bareImage(s.glance("member"), s.disk(image), map[string]string{"hw_firmware_type": c.firmware})
			group := s.makeThing(neutron, "security_group", jsonObject{"name": t.Name()})
			port := s.makeThing(neutron, "port", jsonObject{
				"network_id": s.thingNamed(neutron, "networks", c.network), "security_groups": []string{group.ID},
			})
			address := port.Fixed[0].Address
			if c.network == "private" {
				address = s.makeThing(neutron, "floatingip",
					jsonObject{"floating_network_id": s.thingNamed(neutron, "networks", "public"), "port_id": port.ID}).Floating
			}
			started := time.Now()
			server := s.makeThing(nova, "server", jsonObject{
				"name": "lab-" + c.network, "imageRef": disk, "flavorRef": s.thingNamed(nova, "flavors", c.flavor),
				"networks": []jsonObject{{"port": port.ID}}, "user_data": []byte(tellsOfItself),
			})

			ctx, cancel := context.WithTimeout(t.Context(), 15*time.Minute)
			defer cancel()
			var seen string
			for !strings.Contains(seen, " END") {
				var answer struct{ Server thing }
				if _, err := nova.Get(ctx, nova.ServiceURL("servers", server.ID), &answer, nil); err != nil || answer.Server.Status == "ERROR" { //nolint:bodyclose // the library closes it
					t.Fatalf("the server is %s: %v", answer.Server.Status, err)
				}
				time.Sleep(3 * time.Second)
				console, _ := os.ReadFile(computeLab.File("lab/instances/" + server.ID + "/console.log"))
				_, seen, _ = strings.Cut(string(console), "SEEN ")
			}
			t.Logf("the user data ran after %.0f s", time.Since(started).Seconds())
			s.contains("what the guest saw", seen, append(c.seen, "metadata (http://")...)

			if sshAnswers(ctx, address) == nil {
				t.Error("the security group lets SSH in with no rule for it")
			}
			s.makeThing(neutron, "security_group_rule", jsonObject{"security_group_id": group.ID, "direction": "ingress"})
			ctx, cancel = context.WithTimeout(ctx, time.Minute)
			defer cancel()
			s.check(poll.Until(ctx, time.Second, func() error { return sshAnswers(ctx, address) }))
		})
	}
}
