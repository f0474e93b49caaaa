package builder

import (
	"context"
	"embed"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nodekiln/nodekiln/internal/host"
)

//go:embed scripts
var scripts embed.FS

func script(name string) string {
	text, err := scripts.ReadFile("scripts/" + name)
	if err != nil {
		panic(err) // the names are constants
	}
	return string(text)
}

// sandbox is a folder in which commands run as root, of a user namespace if
// need be, with no network. The image's tree is ./root, and ./in holds inputs.
type sandbox struct {
	dir  string
	date time.Time
	log  io.Writer
}

func newSandbox(parent string, date time.Time, log io.Writer) (*sandbox, error) {
	dir, err := os.MkdirTemp(parent, "sandbox-")
	if err != nil {
		return nil, err
	}
	// The image must not inherit a shared cache folder's default ACL or setgid bit.
	_ = unix.Removexattr(dir, "system.posix_acl_default")
	if err := os.Chmod(dir, 0o700); err != nil {
		return nil, err
	}
	s := &sandbox{dir: dir, date: date, log: log}
	for _, name := range []string{"root", "in", "in/debs"} {
		if err := os.Mkdir(s.file(name), 0o755); err != nil {
			return nil, err
		}
		if err := os.Chmod(s.file(name), 0o755); err != nil {
			return nil, err
		}
	}
	return s, nil
}

func (s *sandbox) file(name string) string { return filepath.Join(s.dir, name) }

// namespaces returns unshare's options. When the first process in them ends, so does all that it started.
func namespaces() []string {
	options := []string{"--mount", "--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"}
	if needsUserNamespace() {
		options = append(options, "--map-root-user", "--map-auto")
	}
	return options
}

func needsUserNamespace() bool { return os.Geteuid() != 0 }

// checkNamespaces explains a host that will not let the sandbox work.
func checkNamespaces(ctx context.Context) error {
	// Switching to nobody proves that the range of subordinate IDs is wide enough.
	probe := append(namespaces(), "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "/bin/true")
	if err := host.Run(ctx, host.Command(ctx, "unshare", probe...)); err != nil {
		return fmt.Errorf("this machine does not allow the namespaces that a build needs: %w\n"+
			"A user needs util-linux 2.38 or later and 65536 IDs in /etc/subuid and /etc/subgid "+
			"(sudo usermod --add-subuids 100000-165535 --add-subgids 100000-165535 USER). "+
			"Ubuntu 24.04 also needs: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0. "+
			"A container must be privileged", err)
	}
	return nil
}

func (s *sandbox) run(ctx context.Context, args ...string) error {
	cmd := host.Command(ctx, "unshare", slices.Concat(namespaces(), []string{"sh", "-c", script("enter.sh"), "sandbox"}, args)...)
	cmd.Dir = s.dir
	// Nothing of the caller's environment gets in: not a secret, and not a proxy.
	cmd.Env = []string{
		"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
		"HOME=/root", "LC_ALL=C.UTF-8", "TZ=UTC",
		"DEBIAN_FRONTEND=noninteractive", "SYSTEMD_OFFLINE=1",
		"SOURCE_DATE_EPOCH=" + strconv.FormatInt(s.date.Unix(), 10),
	}
	cmd.Stderr = s.log
	return host.Run(ctx, cmd)
}

// chroot runs a command inside the image's tree.
func (s *sandbox) chroot(ctx context.Context, args ...string) error {
	return s.run(ctx, append([]string{"sh", "-c", script("chroot.sh"), "chroot"}, args...)...)
}

// tar moves the tree in or out of tree.tar. Extended attributes other than
// these two kinds are the host's labels.
func (s *sandbox) tar(ctx context.Context, args ...string) error {
	return s.run(ctx, append([]string{"tar", "--file=tree.tar", "--directory=root", "--numeric-owner",
		"--xattrs", "--xattrs-include=security.capability", "--xattrs-include=user.*"}, args...)...)
}

// unpack adds to the tree the tar that write produces.
func (s *sandbox) unpack(ctx context.Context, write func(io.Writer) error) error {
	f, err := os.Create(s.file("tree.tar"))
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	defer f.Close()
	if err := write(f); err != nil {
		return err
	}
	// A user namespace cannot make devices, and the kernel supplies them at boot.
	return s.tar(ctx, "--extract", "--preserve-permissions", "--keep-directory-symlink",
		"--anchored", "--exclude=dev/?*", "--exclude=./dev/?*")
}

// archive turns the tree into a tar file, and returns its path.
func (s *sandbox) archive(ctx context.Context) (string, error) {
	if err := s.tar(ctx, "--create", "--sort=name", "--format=pax", "."); err != nil {
		return "", err
	}
	return s.file("tree.tar"), s.run(ctx, "rm", "-rf", "root")
}
