package smoke

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/Masterminds/semver/v3"
	"gopkg.in/yaml.v3"

	"github.com/nodekiln/nodekiln/internal/artifact"
	"github.com/nodekiln/nodekiln/internal/vm"
	"github.com/nodekiln/nodekiln/manifests"
)

const (
	nodeName = "smoke-control-plane"
	// userDataMarker on the console shows that cloud-init has our user data.
	userDataMarker  = "nodekiln-smoke: user data is running"
	successFile     = "/run/cluster-api/bootstrap-success.complete"
	finishedFile    = "/run/nodekiln/finished" // whether kubeadm succeeded or not
	cloudInitOutput = "/var/log/cloud-init-output.log"
)

// imageName also keeps a name from being read as Jinja.
var imageName = regexp.MustCompile(`^[\w.:/@\[\]-]*$`)

func valuesFor(img artifact.Image) (manifests.SmokeValues, error) {
	values := manifests.SmokeValues{
		Kubernetes: img.Kubernetes, KubeadmAPI: "v1beta4", ImageRepository: img.Inputs.ImageRepository, Pause: img.Inputs.Pause,
	}
	version, err := semver.StrictNewVersion(img.Kubernetes)
	if err != nil {
		return values, fmt.Errorf("%s: bad Kubernetes version %q; build the image again", artifact.ImageFile, img.Kubernetes)
	}
	if version.Minor() < 31 {
		values.KubeadmAPI = "v1beta3"
	}
	if values.Pause == "" || !imageName.MatchString(values.Pause+values.ImageRepository) {
		return values, fmt.Errorf("%s: bad pause image %q or image repository %q; build the image again", artifact.ImageFile, values.Pause, values.ImageRepository)
	}
	return values, nil
}

// file is an entry of cloud-init's write_files.
type file struct {
	Path        string `yaml:"path"`
	Owner       string `yaml:"owner"`
	Permissions string `yaml:"permissions"`
	Content     string `yaml:"content"`
}

func rootFile(path, permissions string, content []byte) file {
	return file{path, "root:root", permissions, string(content)}
}

// userData has the form that Cluster API's kubeadm bootstrap provider gives a first control plane.
func userData(values manifests.SmokeValues, login vm.Login, keys pki) ([]byte, error) {
	files := append(slices.Clone(keys.files),
		rootFile("/run/cluster-api/placeholder", "0640", []byte("Makes the folder for the success file.\n")),
		// A hardened image may forbid the tunnel through which we reach the API server.
		rootFile("/etc/ssh/sshd_config.d/00-nodekiln-smoke.conf", "0644",
			fmt.Appendf(nil, "Match User %s\n  AllowTcpForwarding local\n  DisableForwarding no\nMatch all\n", login.User)))
	for _, f := range []struct{ name, path string }{
		{"kubeadm.yaml", "/run/kubeadm/kubeadm.yaml"},
		{"cni.conflist", "/etc/cni/net.d/10-smoke.conflist"},
		{"network.sh", "/run/nodekiln/network.sh"},
	} {
		content, err := manifests.Smoke(f.name, values)
		if err != nil {
			return nil, err
		}
		files = append(files, rootFile(f.path, "0640", content))
	}
	bootCmd := []string{"echo '" + userDataMarker + "' > /dev/ttyS0"}
	if values.Emulated {
		tuning, err := manifests.Smoke("emulation.sh", values)
		if err != nil {
			return nil, err
		}
		bootCmd = append(bootCmd, string(tuning))
	}
	config, err := yaml.Marshal(struct {
		BootCmd    []string `yaml:"bootcmd"`
		WriteFiles []file   `yaml:"write_files"`
		RunCmd     []string `yaml:"runcmd"`
	}{
		BootCmd:    bootCmd,
		WriteFiles: files,
		RunCmd: []string{
			"sh /run/nodekiln/network.sh",
			"kubeadm init --config /run/kubeadm/kubeadm.yaml --skip-token-print && echo success > " + successFile,
			"touch " + finishedFile,
		},
	})
	return slices.Concat([]byte("## template: jinja\n"), login.CloudConfig(), config), err
}
