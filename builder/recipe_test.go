package builder

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/internal/input/lock"
	"github.com/nodekiln/nodekiln/test/expect"
)

// vary changes each plain value within v in turn, and calls check with its path.
func vary(t *testing.T, path string, v reflect.Value, check func(path string)) {
	old := reflect.ValueOf(v.Interface())
	defer v.Set(old)
	switch {
	case v.Type() == reflect.TypeFor[time.Time]():
		v.Set(reflect.ValueOf(time.Unix(1, 0)))
	case v.Kind() == reflect.Struct:
		for i := range v.NumField() {
			vary(t, path+"."+v.Type().Field(i).Name, v.Field(i), check)
		}
		return
	case v.Kind() == reflect.Slice && v.Len() > 0:
		vary(t, path, v.Index(0), check)
		return
	case v.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
	case v.Kind() == reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		v.SetMapIndex(reflect.Zero(v.Type().Key()), reflect.Zero(v.Type().Elem()))
	case v.Kind() == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
	case v.Kind() == reflect.String:
		v.SetString(v.String() + "x")
	case v.Kind() == reflect.Bool:
		v.SetBool(!v.Bool())
	case v.CanInt():
		v.SetInt(v.Int() + 1)
	case v.CanUint():
		v.SetUint(v.Uint() + 1)
	default:
		t.Fatalf("%s: teach this test to vary a %s", path, v.Type())
	}
	check(path)
}

func armoured(body string) string {
	return "-----BEGIN PGP PUBLIC KEY BLOCK-----\n\n" + body + "\n-----END PGP PUBLIC KEY BLOCK-----\n"
}

func TestKeyChangesWithEverySetting(t *testing.T) {
	img := plainImage()
	img.CACertificates = []string{saved(t, asPEM(certificate(t)))}
	img.AptRepositories = []catalog.AptRepository{{Name: "site", Key: saved(t, armoured("mQEN"))}}
	img.Files, img.Hooks = []catalog.File{{Path: "/etc/motd"}}, []catalog.Hook{{Name: "hook"}}
	// Only some values will do for these.
	valid := map[string]string{
		".Settings.OS": "debian-12", ".Settings.CACertificates": saved(t, asPEM(certificate(t))),
		".Settings.AptRepositories.Key": saved(t, armoured("mQIN")), ".Settings.Files.Source": saved(t, "a"), ".Settings.Hooks.Script": saved(t, "a"),
	}
	fields := map[string]*string{
		".Settings.OS": &img.OS, ".Settings.CACertificates": &img.CACertificates[0],
		".Settings.AptRepositories.Key": &img.AptRepositories[0].Key, ".Settings.Files.Source": &img.Files[0].Source, ".Settings.Hooks.Script": &img.Hooks[0].Script,
	}
	// The lock resolves these into downloads, packages and container images, and those enter the key.
	locked := regexp.MustCompile(`^\.(Series|Settings\.(Runc|CNI|Crictl|Packages|Base\..*))$`)
	// Only image.json has these.
	recorded := regexp.MustCompile(`^\.Settings\.(Drivers|Smoke|Properties|OmitProperties|Tags|ImageRepository|Hooks\.Name)$|^\.Testing\.Checks$`)
	// These are in neither the image nor its record, and an image with a template has another builder.
	neither := regexp.MustCompile(`^\.(EOL|Packer|Testing\..*)$`)
	before := recipeOf(t, img)
	key, diskKey, files, record := before.key(), before.diskKey(), configured(t, before), described(before)
	vary(t, "", reflect.ValueOf(&img).Elem(), func(path string) {
		if field := fields[path]; field != nil {
			*field = valid[path]
		}
		r := recipeOf(t, img)
		matters := !locked.MatchString(path) && (!neither.MatchString(path) || recorded.MatchString(path))
		expect.Equal(t, path+" changes the key", r.key() != key, matters)
		expect.Equal(t, path+" changes the disk's half", r.diskKey() != diskKey, matters && !recorded.MatchString(path))
		if r.diskKey() == diskKey {
			expect.Equal(t, "the node's files after a change to "+path, configured(t, r), files)
		}
		if r.key() == key {
			expect.Equal(t, "the record after a change to "+path, described(r), record)
		}
	})
}

// described leaves out the settings: while the key is the same, a record keeps those that its disk was built with.
func described(r *recipe) string {
	record := r.recordFor(artifact.Image{})
	record.Settings = nil
	return hashOf(record)
}

func TestARawDiskHasNoCompression(t *testing.T) {
	r := recipeOf(t, plainImage())
	r.Format, r.Compression = "raw", "zlib"
	key := r.key()
	r.Compression = "zstd"
	expect.Equal(t, "key", r.key(), key)
}

// A field that the lock's types gain, lose or rename would give every disk other UUIDs.
func TestTheSeedOfUUIDsStays(t *testing.T) {
	r := recipeOf(t, plainImage())
	r.inputs.System.Packages, r.local.Certificates = []lock.Package{{}}, []localFile{{}}
	const seed = `{"System":{"OS":"","Date":"2025-06-01T00:00:00Z","Requested":null,"Packages":[` +
		`{"Name":"","Version":"","Arch":"","Archive":"","Path":"","Size":0,"SHA256":""}]},` +
		`"Base":"","Certificates":[{"Name":"","SHA256":"","Mode":0,"UID":0,"GID":0}]}`
	r.revision = "any"
	expect.Equal(t, "seed", r.systemID(), artifact.Hash([]byte(seed)))
}

func TestKeyChangesWithTheLockAndTheBuilder(t *testing.T) {
	r := recipeOf(t, plainImage())
	r.inputs.Downloads, r.inputs.Images, r.inputs.System.Packages = []lock.Download{{Name: "kubelet"}}, []lock.Image{{}}, []lock.Package{{}}
	key, diskKey, system := r.key(), r.diskKey(), r.systemID()
	vary(t, "", reflect.ValueOf(&r.inputs).Elem(), func(path string) {
		expect.Equal(t, path+" changes the key", r.key() != key, true)
		expect.Equal(t, path+" changes the disk's half", r.diskKey() != diskKey, path != ".Downloads.URL")
	})
	vary(t, "", reflect.ValueOf(&r.inputs.System).Elem(), func(path string) { expect.Equal(t, path+" changes the system", r.systemID() != system, true) })
	r.revision = "next"
	expect.Equal(t, "a revision changes the key", r.diskKey() != diskKey, true)
	diskKey = r.diskKey()
	r.os.EFI.GRUB += "x"
	expect.Equal(t, "the OS's table changes the key", r.diskKey() != diskKey, true)
	r.Kubernetes, r.inputs.Downloads[0].SHA256 = "1.35.0", "other"
	expect.Equal(t, "another release's system", r.systemID(), system)
}

func TestKeyIgnoresWhereLocalFilesLie(t *testing.T) {
	ca := asPEM(certificate(t))
	key := func() string {
		img := plainImage()
		img.CACertificates = []string{saved(t, ca)}
		img.AptRepositories = []catalog.AptRepository{{Name: "site", Key: saved(t, armoured("mQEN"))}}
		img.Files = []catalog.File{{Path: "/etc/motd", Source: saved(t, "hello")}}
		img.Hooks = []catalog.Hook{{Name: "hook", Script: saved(t, "true")}}
		return recipeOf(t, img).key()
	}
	expect.Equal(t, "key", key(), key())
}

func certificate(t *testing.T) []byte {
	t.Helper()
	public, private, err := ed25519.GenerateKey(nil)
	expect.OK(t, err)
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	expect.OK(t, err)
	return der
}

func asPEM(der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

func TestCertificatesAsPeopleSaveThem(t *testing.T) {
	der := certificate(t)
	one, two := asPEM(der), asPEM(certificate(t))
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(one)
	expect.OK(t, err)
	for how, c := range map[string]struct{ text, want string }{
		"PEM": {one, one}, "DER": {string(der), one}, "UTF-16": {wide, one},
		"BOM and CRLF": {"\uFEFF" + strings.ReplaceAll(one, "\n", "\r\n"), one},
		"indented":     {"  " + strings.ReplaceAll(one, "\n", "\n  "), one},
		"a bundle":     {"subject=one\n" + one + "# two\n" + two, one + "|" + two},
	} {
		files, err := readCertificates(saved(t, c.text))
		expect.OK(t, err)
		var contents []string
		names := map[string]bool{}
		for _, f := range files {
			contents, names[f.Name] = append(contents, string(f.content)), true
		}
		expect.Equal(t, how, strings.Join(contents, "|"), c.want)
		expect.Equal(t, how+": names", len(names), len(files))
	}
	for text, want := range map[string]string{
		one + strings.ReplaceAll(two, "CERTIFICATE", "EC PRIVATE KEY"): "private key",

		one + two[:100]:           "not a whole",
		"":                        "not a whole",
		one + asPEM([]byte("no")): "block 2",
	} {
		_, err := readCertificates(saved(t, text))
		expect.Error(t, err, want)
	}
}

func TestHooksAsPeopleSaveThem(t *testing.T) {
	for text, want := range map[string]string{
		"\uFEFF#!/bin/bash\r\ntrue\r\n": "#!/bin/bash\ntrue\n",
		"true\r\n":                      "#!/bin/sh -e\ntrue\n",
	} {
		f, err := readHook(catalog.Hook{Script: saved(t, text)})
		expect.OK(t, err)
		expect.Equal(t, "hook", string(f.content), want)
	}
}

func TestEveryBadLocalFileIsNamed(t *testing.T) {
	_, err := readLocal(t.Context(), catalog.Settings{
		Files: []catalog.File{{Path: "/opt/tree", Source: t.TempDir()}},
		Hooks: []catalog.Hook{{Name: "binary", Script: saved(t, "\x7fELF\x00")}},
	})
	expect.Error(t, err, "the source of /opt/tree")
	expect.Error(t, err, "hook binary")
}
