package lab

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/slice"
)

// Mirror returns the handler that serves the assembled parts and the OS snapshot. It downloads nothing.
func (c Cache) Mirror() (http.Handler, error) {
	for _, p := range contents() {
		if err := c.require(p); err != nil {
			return nil, err
		}
	}
	return c.folders(), nil
}

// folders are all that may be served. Any may be absent.
func (c Cache) folders() mirror {
	return append(mirror{c.snapshotDir(), c.dir(ciliumImages())}, slice.Map(contents(), c.dir)...)
}

// mirror serves several folders as one.
type mirror []string

func (m mirror) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	name := strings.TrimPrefix(r.URL.Path, "/")
	switch {
	case r.Method != http.MethodGet && r.Method != http.MethodHead:
		w.Header().Set("Allow", "GET, HEAD")
		http.Error(w, "the lab's mirror is read-only", http.StatusMethodNotAllowed)
	case name == "v2" || name == "v2/":
		w.Header().Set("Docker-Distribution-Api-Version", "registry/2.0")
		fmt.Fprintln(w, "{}")
	case strings.HasPrefix(name, "v2/"):
		m.serveRegistry(w, r, strings.TrimPrefix(name, "v2/"))
	default:
		m.serveFile(w, r, name)
	}
}

// open returns the regular file of that name, or nil.
func (m mirror) open(name string) (*os.File, fs.FileInfo) {
	if !fs.ValidPath(name) {
		return nil, nil
	}
	for _, dir := range m {
		file := filepath.Join(dir, name)
		if info, err := os.Stat(file); err == nil && info.Mode().IsRegular() {
			if f, err := os.Open(file); err == nil {
				return f, info
			}
		}
	}
	return nil, nil
}

func (m mirror) serveFile(w http.ResponseWriter, r *http.Request, name string) {
	f, info := m.open(name)
	if f == nil {
		http.Error(w, "not in the lab's mirror", http.StatusNotFound)
		return
	}
	defer f.Close()
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("ETag", fmt.Sprintf(`"%x-%x"`, info.ModTime().UnixNano(), info.Size()))
	http.ServeContent(w, r, "", info.ModTime(), f)
}

// serveRegistry answers REPOSITORY/manifests/REFERENCE and REPOSITORY/blobs/DIGEST.
// As containerd does with a mirror, the client names the upstream registry in "ns".
func (m mirror) serveRegistry(w http.ResponseWriter, r *http.Request, name string) {
	isBlob := path.Base(path.Dir(name)) == "blobs"
	f, _ := m.open("v2/" + cmp.Or(r.URL.Query().Get("ns"), "registry.k8s.io") + "/" + name)
	if f == nil {
		code := "MANIFEST_UNKNOWN"
		if isBlob {
			code = "BLOB_UNKNOWN"
		}
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusNotFound)
		fmt.Fprintf(w, `{"errors":[{"code":%q,"message":"not in the lab's mirror"}]}`, code)
		return
	}
	defer f.Close()
	if isBlob {
		serveDigested(w, r, "application/octet-stream", path.Base(name), f)
		return
	}
	var manifest struct{ MediaType string }
	text, err := io.ReadAll(f)
	if err == nil {
		err = json.Unmarshal(text, &manifest)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	serveDigested(w, r, manifest.MediaType, fmt.Sprintf("sha256:%x", sha256.Sum256(text)), bytes.NewReader(text))
}

func serveDigested(w http.ResponseWriter, r *http.Request, mediaType, digest string, content io.ReadSeeker) {
	w.Header().Set("Content-Type", mediaType)
	w.Header().Set("Docker-Content-Digest", digest)
	w.Header().Set("ETag", `"`+digest+`"`)
	http.ServeContent(w, r, "", time.Time{}, content)
}
