package builder

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/need"
)

func TestKernelsSortByNumber(t *testing.T) {
	ordered := []string{"", "6.8.0-9-generic", "6.8.0-100-generic", "6.12.9+deb13-amd64", "6.12.48+deb13-amd64", "7.0"}
	expect.Equal(t, "sorted", slices.IsSortedFunc(ordered, func(a, b string) int { return strings.Compare(sortable(a), sortable(b)) }), true)
}

func planOf(t *testing.T, tree []byte, keep ...string) systemPlan {
	open := func() (*os.File, error) { return os.Open(saved(t, string(tree))) }
	return systemPlan{parts: []func() (*os.File, error){open}, packed: context.Cause, keep: keep, size: smallRoot}
}

func TestPackLeavesNoIdentity(t *testing.T) {
	need.Programs(t, "mke2fs", "debugfs")
	j := newJob(t)
	tree := tarOf(t, file("./boot/vmlinuz-6.12.1", nil), file("./boot/vmlinuz-6.9.1", nil), file("./etc/machine-id", []byte("1234")),
		file("./etc/ssh/ssh_host_rsa_key", []byte("secret")), file("./root/.ssh/config", []byte("asked for")))
	sys, err := j.makeSystem(t.Context(), planOf(t, tree, "/root/.ssh/config"))
	expect.OK(t, err)
	defer sys.files.Close()
	root := sys.root
	expect.Equal(t, "kernel", sys.kernel, "6.12.1")
	for path, want := range map[string]string{"/etc/machine-id": "", "/root/.ssh/config": "asked for"} {
		text, err := root.ReadFile(t.Context(), path)
		expect.OK(t, err)
		expect.Equal(t, path, string(text), want)
	}
	_, err = root.ReadFile(t.Context(), "/etc/ssh/ssh_host_rsa_key")
	expect.Error(t, err, fs.ErrNotExist.Error())
}

func TestAHardLinkOutlivesItsCleanedFirstName(t *testing.T) {
	link := func(name string) entry {
		return entry{Header: tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: "./tmp/tool"}}
	}
	tree, err := os.Open(saved(t, string(tarOf(t, file("./tmp/tool", []byte("code")), link("./usr/a"), link("./usr/b")))))
	expect.OK(t, err)
	defer tree.Close()
	var got []string
	expect.OK(t, cleaned(tree, nil, func(h *tar.Header, content io.Reader) error {
		text, err := io.ReadAll(content)
		got = append(got, fmt.Sprintf("%s=%s%s", h.Name, text, h.Linkname))
		return err
	}))
	expect.Equal(t, "entries", got, []string{"./usr/a=code", "./usr/b=./usr/a"})
}
