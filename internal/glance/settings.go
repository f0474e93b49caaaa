package glance

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/nodekiln/nodekiln/internal/textfile"
)

// ConfigError means that the settings for a cloud are missing or wrong. Nothing was sent.
type ConfigError struct{ Err error }

func (e *ConfigError) Error() string { return e.Err.Error() }
func (e *ConfigError) Unwrap() error { return e.Err }

// environmentCloud is the openstack client's name for the cloud that OS_* alone describe.
const environmentCloud = "envvars"

const maxCloudsFile = 4 << 20

// settings are one cloud's, with the keys under auth beside the others.
type settings map[string]string

// loadSettings finds the named or the default cloud.
func loadSettings(name string, getenv func(string) string) (string, settings, error) {
	clouds, err := readClouds("clouds", "OS_CLIENT_CONFIG_FILE", getenv)
	if err != nil {
		return "", nil, err
	}
	secure, err := readClouds("secure", "OS_CLIENT_SECURE_FILE", getenv)
	if err != nil {
		return "", nil, err
	}
	known := slices.Concat(slices.Collect(maps.Keys(clouds.Clouds)), slices.Collect(maps.Keys(secure.Clouds)))
	slices.Sort(known)
	known = slices.Compact(known)

	s := settings{}
	name = cmp.Or(name, getenv("OS_CLOUD"))
	switch {
	case slices.Contains(known, name):
	case (name == "" || name == environmentCloud) && getenv("OS_AUTH_URL") != "":
		s.addEnvironment(getenv)
		return environmentCloud, s, nil
	case name == "" && len(known) == 1:
		name = known[0]
	case len(known) == 0 && clouds.path != "":
		return "", nil, fmt.Errorf("%s has no entries under the key \"clouds\"", clouds.path)
	case len(known) == 0:
		return "", nil, fmt.Errorf("found no clouds.yaml in %s; put one there, name one in OS_CLIENT_CONFIG_FILE, or set OS_AUTH_URL and the other OS_* variables",
			strings.Join(configFolders(getenv), ", "))
	case name == "":
		return "", nil, fmt.Errorf("choose a cloud with --cloud or OS_CLOUD; %s has: %s", cmp.Or(clouds.path, secure.path), strings.Join(known, ", "))
	default:
		return "", nil, fmt.Errorf("unknown cloud %q; %s has: %s", name, cmp.Or(clouds.path, secure.path), strings.Join(known, ", "))
	}

	if err := errors.Join(s.add(clouds.Clouds[name], clouds.path), s.add(secure.Clouds[name], secure.path)); err != nil {
		return "", nil, err
	}
	if profile := cmp.Or(s["profile"], s["cloud"]); profile != "" {
		if s, err = s.overProfile(profile, getenv); err != nil {
			return "", nil, err
		}
	}
	s.addEnvironment(getenv)
	return name, s, nil
}

func (s settings) overProfile(profile string, getenv func(string) string) (settings, error) {
	public, err := readClouds("clouds-public", "OS_CLIENT_VENDOR_FILE", getenv)
	if err != nil {
		return nil, err
	}
	entry, found := public.Profiles[profile]
	if !found && s["auth_url"] == "" {
		return nil, fmt.Errorf("the profile %q is in no clouds-public.yaml; add it there, or give the cloud an auth_url", profile)
	}
	base := settings{}
	err = base.add(entry, public.path)
	maps.Copy(base, s)
	return base, err
}

// add takes in a cloud's entry. Values stay text, so that a password such as 0123 keeps its zero.
func (s settings) add(entry map[string]yaml.Node, path string) error {
	var auth map[string]yaml.Node
	for key, node := range entry {
		if node.Alias != nil {
			node = *node.Alias
		}
		switch {
		case key == "auth":
			if node.Decode(&auth) != nil {
				return fmt.Errorf("%s:%d: auth must be a mapping, with keys such as auth_url, each given once", path, node.Line)
			}
		case key == "regions" && node.Kind == yaml.SequenceNode && len(node.Content) > 0:
			var region struct{ Name string }
			if node.Content[0].Decode(&region) != nil {
				region.Name = node.Content[0].Value
			}
			s["first_region"] = region.Name
		case node.Kind == yaml.ScalarNode && node.Tag != "!!null":
			s[strings.ReplaceAll(key, "-", "_")] = node.Value
		}
	}
	if auth == nil {
		return nil
	}
	delete(auth, "auth")
	return s.add(auth, path)
}

// addEnvironment follows the openstack client, in which some variables override the file and
// others only fill its gaps. Unlike there, one cloud's password never goes to another's Keystone.
func (s settings) addEnvironment(getenv func(string) string) {
	variable := func(key string) string { return strings.TrimSuffix(getenv("OS_"+strings.ToUpper(key)), "\r") }
	keystone := func(url string) string { return strings.TrimSuffix(strings.TrimRight(url, "/"), "/v3") }
	if ours, theirs := s["auth_url"], variable("auth_url"); ours != "" && theirs != "" && keystone(ours) != keystone(theirs) {
		return
	}
	for _, key := range []string{"username", "password", "region_name", "interface", "cacert", "cert", "key"} {
		s[key] = cmp.Or(variable(key), s[key])
	}
	for _, alternatives := range [][]string{
		{"auth_url"}, {"auth_type"}, {"endpoint_type"}, {"verify", "insecure"}, {"image_endpoint_override"},
		{"user_id", "username"}, {"token"},
		{"project_name", "project_id", "tenant_name", "tenant_id"},
		{"user_domain_name", "user_domain_id"}, {"project_domain_name", "project_domain_id"},
		{"domain_name", "domain_id"}, {"default_domain", "default_domain_id", "default_domain_name"},
		{"application_credential_id", "application_credential_name"}, {"application_credential_secret"},
	} {
		if !slices.ContainsFunc(alternatives, func(key string) bool { return s[key] != "" }) {
			for _, key := range alternatives {
				s[key] = variable(key)
			}
		}
	}
}

type cloudsFile struct {
	path     string
	Clouds   map[string]map[string]yaml.Node `yaml:"clouds"`
	Profiles map[string]map[string]yaml.Node `yaml:"public-clouds"`
}

// readClouds reads the file that the variable names, or else the first in the usual folders.
func readClouds(base, variable string, getenv func(string) string) (cloudsFile, error) {
	if path := getenv(variable); path != "" {
		text, err := textfile.Read(path, maxCloudsFile)
		if err != nil {
			return cloudsFile{}, fmt.Errorf("%s: %w", variable, err)
		}
		return parseClouds(path, text)
	}
	for _, folder := range configFolders(getenv) {
		for _, ending := range []string{".yaml", ".yml", ".json"} {
			path := filepath.Join(folder, base+ending)
			text, err := textfile.Read(path, maxCloudsFile)
			if err == nil {
				return parseClouds(path, text)
			}
			// A folder that we may not enter hides nothing that was meant for us.
			if _, statErr := os.Stat(path); statErr == nil && !errors.Is(err, fs.ErrNotExist) {
				return cloudsFile{}, err
			}
		}
	}
	return cloudsFile{}, nil
}

func parseClouds(path string, text []byte) (cloudsFile, error) {
	file := cloudsFile{path: path}
	if err := yaml.Unmarshal(text, &file); err != nil {
		// The parser's own message can quote a password, so only its line number is passed on.
		if line := regexp.MustCompile(`^yaml: (?:unmarshal errors:\s+)?line (\d+):`).FindStringSubmatch(err.Error()); line != nil {
			path += ":" + line[1]
		}
		return cloudsFile{}, fmt.Errorf("%s: not YAML of the form clouds: {NAME: {auth: ...}}; look for tabs, uneven indents, a repeated key, or a password that needs quotes", path)
	}
	return file, nil
}

func configFolders(getenv func(string) string) []string {
	folders := []string{"."}
	if config := getenv("XDG_CONFIG_HOME"); config != "" {
		folders = append(folders, filepath.Join(config, "openstack"))
	}
	if home := getenv("HOME"); home != "" {
		folders = append(folders, filepath.Join(home, ".config", "openstack"))
	}
	return append(folders, "/etc/openstack")
}
