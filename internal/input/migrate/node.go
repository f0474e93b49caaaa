package migrate

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/input/catalog"
	"github.com/nodekiln/nodekiln/manifests"
)

// nodeTranslations have no from, since translateNode makes each of several variables.
// Among settings, a key within one of them is a path such as kubelet/systemReserved/cpu.
func nodeTranslations() []translation {
	kubelet := func(i catalog.Image) []string {
		values := i.Kubelet.Values()
		return slice.Map(sortedKeys(values), func(key string) string { return key + "=" + values[key] })
	}
	return []translation{
		{"storage", "extra_debs", addedList, nil, func(i catalog.Image) []string { return i.Storage }},
		{"ntp_servers", "ntp_servers", wholeList, nil, func(i catalog.Image) []string { return i.NTPServers }},
		{"proxy", "https_proxy", single, nil, func(i catalog.Image) []string { return i.Proxy.Environment() }},
		{"kubelet", kubeletArgs, single, nil, kubelet},
	}
}

const (
	kubeletArgs = "kubelet_extra_args"
	autoSizing  = "kubernetes_enable_automatic_resource_sizing"
)

// translateNode adds to result, and returns the variables that it has dealt with.
func (m *migration) translateNode(version string, given variables, result settings) (done []string) {
	vs, done := withAnsible(given, "ntp_servers", kubeletArgs, autoSizing)
	carry := func(s settings, names ...string) (ok bool) {
		done = append(done, names...)
		names = slices.DeleteFunc(names, vs.unset)
		_, problem := tryAlone(version, result.with(s))
		if slices.ContainsFunc(names, func(name string) bool { return !vs.isPlain(name) }) {
			problem = "its value is not plain text; set it in the catalog"
		}
		if problem == "" {
			maps.Copy(result, s)
			return len(names) > 0
		}
		for _, name := range names {
			m.omit(vs[name].file, name, problem)
		}
		return false
	}
	listed := func(name string) []string {
		if vs.unset(name) {
			return nil
		}
		return words(strings.ReplaceAll(vs.get(name), ",", " "))
	}
	carry(settings{"ntp_servers": listed("ntp_servers")}, "ntp_servers")
	public := func(name string) []string {
		if !credentials.MatchString(vs.get(name)) {
			return listed(name)
		}
		m.omit(vs[name].file, name, "the URL is carried over without its credentials, which anyone with the image "+
			"could read; have user data write the whole of it to /etc/default/containerd-proxy")
		return one(credentials.ReplaceAllString(vs.get(name), "$1"))
	}
	proxy := settings{"proxy/http": public("http_proxy"), "proxy/https": public("https_proxy"),
		"proxy/no_proxy": listed("no_proxy")}
	if carry(proxy, "http_proxy", "https_proxy", "no_proxy") {
		m.assume("the nodes pull through the proxy too, which image-builder uses only to build; " +
			"if not, remove proxy. nodekiln's own downloads take the proxy from its environment")
	}
	if done = append(done, autoSizing); !vs.unset(autoSizing) {
		carry(settings{"kubelet/autoReserve": one(vs.get(autoSizing))}, autoSizing)
	}
	flags, others := kubeletSettings(vs.get(kubeletArgs))
	if carry(flags, kubeletArgs) && len(others) > 0 {
		m.omit(vs[kubeletArgs].file, kubeletArgs, "kubelet has no key for "+strings.Join(others, ", ")+
			"; put such flags in /etc/default/kubelet, with files")
	}
	m.findStorage(vs, result)
	maps.DeleteFunc(result, func(_ string, words []string) bool { return len(words) == 0 })
	return done
}

var credentials = regexp.MustCompile(`(?s)^(\s*\w+://).*@`)

var assignment = regexp.MustCompile(`(\w+)=("[^"]*"|'[^']*'|\S*)`)

// withAnsible adds the wanted variables that are handed to Ansible within others. Of those others,
// it names the ones that hold nothing else.
func withAnsible(given variables, wanted ...string) (vs variables, done []string) {
	vs = maps.Clone(given)
	for _, outer := range []string{"ansible_extra_vars", "ansible_user_vars"} {
		rest := assignment.ReplaceAllStringFunc(given.get(outer), func(text string) string {
			name, value, _ := strings.Cut(text, "=")
			if !slices.Contains(wanted, name) {
				return text
			}
			vs[name] = variable{value: strings.Trim(value, `"'`), file: given[outer].file}
			return ""
		})
		if strings.TrimSpace(rest) == "" && !given[outer].complex {
			done = append(done, outer)
		}
	}
	return vs, done
}

var (
	kubeletFlag = regexp.MustCompile(`(?:^|[\s"'])(--?[a-z][a-z0-9-]*)(?:=(\S*)|\s+([^\s-]\S*))?`)
	kubeletKeys = map[string]string{
		"--system-reserved": "systemReserved", "--kube-reserved": "kubeReserved", "--eviction-hard": "evictionHard",
		"--max-pods": "maxPods", "--pod-max-pids": "podPidsLimit", "--seccomp-default": "seccompDefault",
		"--image-gc-high-threshold": "imageGCHighThresholdPercent",
		"--image-gc-low-threshold":  "imageGCLowThresholdPercent",
		"--container-log-max-size":  "containerLogMaxSize", "--container-log-max-files": "containerLogMaxFiles",
		"--cpu-manager-policy": "cpuManagerPolicy", "--topology-manager-policy": "topologyManagerPolicy",
		"--serialize-image-pulls": "serializeImagePulls", "--allowed-unsafe-sysctls": "allowedUnsafeSysctls",
		"--feature-gates": "featureGates",
	}
)

// kubeletSettings reads the kubelet's flags, and names those that the catalog has no key for.
func kubeletSettings(args string) (s settings, others []string) {
	s = settings{}
	for _, match := range kubeletFlag.FindAllStringSubmatch(args, -1) {
		key, value := kubeletKeys[match[1]], strings.Trim(match[2]+match[3], `"'`)
		if key == "" {
			others = slice.AppendNew(others, match[1])
			continue
		}
		key = "kubelet/" + key
		if value == "" {
			value = "true"
		}
		for item := range strings.SplitSeq(value, ",") {
			if i := strings.IndexAny(item, "=<"); i > 0 {
				s[key+"/"+item[:i]] = one(item[i+1:])
			} else {
				s[key] = append(s[key], item)
			}
		}
	}
	return s, others
}

var multipathRole = regexp.MustCompile(`\bmultipathd\b`)

// findStorage puts each kind of storage in the place of its chief package. One with a version stays as well.
func (m *migration) findStorage(vs variables, result settings) {
	asRole := slices.ContainsFunc(sortedKeys(vs), func(name string) bool {
		return (strings.Contains(name, "custom_role") || strings.HasPrefix(name, "ansible_")) &&
			multipathRole.MatchString(vs.get(name))
	})
	for _, kind := range manifests.StorageNames() {
		packages := manifests.StorageFor(one(kind)).Packages
		chief := func(request string) bool { return strings.HasPrefix(request+"=", packages[0]+"=") }
		if slices.ContainsFunc(result["packages"], chief) || kind == "multipath" && asRole {
			result["storage"] = append(result["storage"], kind)
			result["packages"] = slice.Without(result["packages"], packages)
			m.assume("the packages of storage are for CSI drivers, and so their modules and services start at boot")
		}
	}
}

// within returns the map of the settings beneath a key, or nil if there are none.
func (s settings) within(key string) *yaml.Node {
	inner := settings{}
	for path, words := range s {
		if rest, ok := strings.CutPrefix(path, key+"/"); ok && len(words) > 0 {
			inner[rest] = words
		}
	}
	if len(inner) == 0 {
		return nil
	}
	node := mapping()
	for _, name := range slice.Distinct(slice.Map(sortedKeys(inner), func(path string) string {
		first, _, _ := strings.Cut(path, "/")
		return first
	})) {
		switch words := inner[name]; {
		case len(words) > 1 || name == "no_proxy":
			put(node, name, sequence(words))
		case len(words) == 1: // with no tag, so that a number stays one
			put(node, name, &yaml.Node{Kind: yaml.ScalarNode, Value: words[0]})
		default:
			put(node, name, inner.within(name))
		}
	}
	return node
}
