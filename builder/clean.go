package builder

import (
	"archive/tar"
	"errors"
	"io"
	"os"
	"path"
	"slices"
)

const iscsiName = "/etc/iscsi/initiatorname.iscsi"

// leftovers are paths that would tie every clone to the build, or to one another.
// A match takes all that is beneath it too.
var leftovers = []string{
	// Identity and secrets
	"/etc/ssh/ssh_host_*", "/root/.ssh/*", "/home/*/.ssh/authorized_keys",
	"/etc/sudoers.d/90-cloud-init-users", "/var/lib/dbus/machine-id",
	"/var/lib/systemd/random-seed", "/var/lib/systemd/credential.secret",
	iscsiName, "/etc/nvme/hostid", "/etc/nvme/hostnqn",
	// A boot that has happened, or an installer's opinion of the next one
	"/var/lib/cloud/*", "/etc/cloud/cloud-init.disabled", "/etc/cloud/ds-identify.cfg",
	"/etc/cloud/cloud.cfg.d/90_dpkg.cfg", "/etc/cloud/cloud.cfg.d/*installer*", "/etc/cloud/cloud.cfg.d/*subiquity*",
	"/etc/netplan/50-cloud-init.yaml", "/etc/netplan/00-installer-config*.yaml",
	"/etc/network/interfaces.d/50-cloud-init*", "/etc/udev/rules.d/70-persistent-net.rules", "/var/lib/dhcp/*",
	"/etc/.resolv.conf.systemd-resolved.bak", "/swap.img", "/swapfile",
	"/var/lib/containerd/*",
	// Scratch and caches
	"/dev/*", "/proc/*", "/run/*", "/sys/*", "/tmp/*", "/var/tmp/*", "/var/crash/*", "/lost+found",
	"/root/.bash_history", "/home/*/.bash_history", "/var/log/journal/*",
	"/var/cache/apt/*.bin", "/var/cache/apt/archives/*", "/var/lib/apt/lists/*",
	"/var/cache/debconf/*-old", "/var/lib/dpkg/*-old", "/var/cache/ldconfig/aux-cache",
	"/boot/efi/*", "/boot/*.bak",
}

// leftover reports whether a clean, absolute path stays out of the image.
func leftover(name string, isDir bool) bool {
	for at := name; at != "/"; at = path.Dir(at) {
		// Logs go, but their folders stay: programs do not make them again.
		if at == "/var/log" && !isDir {
			return true
		}
		for _, pattern := range leftovers {
			if matched, _ := path.Match(pattern, at); matched {
				return true
			}
		}
	}
	return false
}

// cleaned visits the entries of a tar file that are not leftovers, or are in keep.
func cleaned(tree *os.File, keep []string, visit func(*tar.Header, io.Reader) error) error {
	// A tar has a file's content only under its first name. If that goes, the next name takes over.
	type orphan struct {
		header *tar.Header
		offset int64
		heir   string
	}
	orphans := map[string]*orphan{}
	for archive := tar.NewReader(tree); ; {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if name := absolute(h.Name); leftover(name, h.Typeflag == tar.TypeDir) && !slices.Contains(keep, name) {
			offset, err := tree.Seek(0, io.SeekCurrent)
			if err != nil {
				return err
			}
			orphans[name] = &orphan{header: h, offset: offset}
			continue
		}
		var content io.Reader = archive
		switch o := orphans[absolute(h.Linkname)]; {
		case h.Typeflag != tar.TypeLink || o == nil:
		case o.heir != "":
			h.Linkname = o.heir
		default:
			o.heir, o.header.Name = h.Name, h.Name
			h, content = o.header, io.NewSectionReader(tree, o.offset, o.header.Size)
		}
		if err := visit(h, content); err != nil {
			return err
		}
	}
}

func absolute(name string) string { return path.Clean("/" + name) }

// cloneIdentity makes each clone choose its own names. The machine ID is empty
// rather than absent, or systemd would run its interactive first-boot set-up.
func cloneIdentity(iscsi bool) []entry {
	id := file("etc/machine-id", nil)
	id.Mode = 0o444
	if iscsi {
		return []entry{id, file(iscsiName, []byte("GenerateName=yes\n"))}
	}
	return []entry{id}
}
