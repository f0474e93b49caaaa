package qemu

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// These follow Nova 26's nova/api/metadata/base.py and nova/virt/netutils.py.
const (
	metaData = `{"uuid": %q, "name": %q, "hostname": %q, "launch_index": 0, "availability_zone": "nova",
  "project_id": "nodekiln", "devices": %s, "dedicated_cpus": []}`
	networkData = `{
  "links": [{"id": "tap0", "vif_id": "port0", "type": "ovs", "mtu": %s, "ethernet_mac_address": %q}],
  "networks": [
    {"id": "network0", "link": "tap0", "network_id": "smoke", %s},
    {"id": "network1", "link": "tap0", "network_id": "smoke", "type": "ipv6_slaac", "ip_address": %q,
      "netmask": "ffff:ffff:ffff:ffff::", "services": [], "routes": [{"network": "::", "netmask": "::", "gateway": %q}]}
  ],
  "services": []
}`
	leasedNetwork = `"type": "ipv4_dhcp"`
	staticNetwork = `"type": "ipv4", "ip_address": %q, "netmask": %q, "services": [],
      "routes": [{"network": "0.0.0.0", "netmask": "0.0.0.0", "gateway": %q}]`
)

// metadataVersions are the latest of Nova's, all of which have every document.
var metadataVersions = []string{"2016-10-06", "2017-02-22", "2018-08-27", "2020-10-14", "latest"}

func (s Spec) name() string { return cmp.Or(s.Hostname, "node") }

func (s Spec) fullName() string { return s.name() + ".novalocal" }

// documents are what Nova tells a machine, in either way.
func (s Spec) documents() map[string]string {
	mtu, first := "null", leasedNetwork // where there is DHCP, Nova leaves the MTU to it
	if s.Static {
		mtu, first = strconv.Itoa(lan.MTU), fmt.Sprintf(staticNetwork, address(s.seat), netmask, lan.Gateway)
	}
	mac := macAddress(s.seat)
	return map[string]string{
		"meta_data.json":    fmt.Sprintf(metaData, s.id, s.name(), s.fullName(), s.taggedDevices()),
		"network_data.json": fmt.Sprintf(networkData, mtu, mac, first, lan.SLAAC(mac), lan.Router),
		"user_data":         string(s.UserData),
		"vendor_data.json":  "{}",
		"vendor_data2.json": `{"static": {}}`,
	}
}

// served returns the metadata service's files by their paths, or nil for a machine that has a config drive.
func (s Spec) served() map[string]string {
	if !s.MetadataService {
		return nil
	}
	files := map[string]string{"/openstack": strings.Join(metadataVersions, "\n")}
	folder := func(dir string, entries map[string]string) {
		files[dir] = strings.Join(slices.Sorted(maps.Keys(entries)), "\n")
		for name, text := range entries {
			files[dir+"/"+name] = text
		}
	}
	for _, version := range metadataVersions {
		folder("/openstack/"+version, s.documents())
	}
	// cloud-init also reads every key of EC2's kind, each by a request of its own. These are a few.
	folder("/latest/meta-data", map[string]string{
		"instance-id": fmt.Sprintf("i-%08x", 1+s.seat), "local-ipv4": address(s.seat).String(),
		"hostname": s.fullName(), "local-hostname": s.fullName(),
	})
	return files
}

// writeConfigDrive lays out what Nova puts on a config drive.
func (s Spec) writeConfigDrive(tree string) error {
	latest := filepath.Join(tree, "openstack", "latest")
	err := os.MkdirAll(latest, 0o755)
	for name, text := range s.documents() {
		err = cmp.Or(err, os.WriteFile(filepath.Join(latest, name), []byte(text), 0o644))
	}
	return err
}
