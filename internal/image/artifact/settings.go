package artifact

// Settings is what the catalog set in a disk, beside what Inputs has. It holds no file's content and no secret.
type Settings struct {
	Packages        []string            `json:"packages,omitempty"` // those that the catalog asks for
	AptRepositories []AptRepository     `json:"apt_repositories,omitempty"`
	Files           []PlacedFile        `json:"files,omitempty"`
	Hooks           []string            `json:"hooks,omitempty"` // their names, in the order in which they ran
	Images          []string            `json:"images,omitempty"`
	RegistryMirrors map[string][]string `json:"registry_mirrors,omitempty"`
	KernelArgs      []string            `json:"kernel_args,omitempty"`
	Sysctls         map[string]string   `json:"sysctls,omitempty"`
	Modules         []string            `json:"modules,omitempty"`
	Datasources     []string            `json:"datasources,omitempty"`
	NTPServers      []string            `json:"ntp_servers,omitempty"`
	Proxy           Proxy               `json:"proxy,omitzero"`
	Kubelet         Kubelet             `json:"kubelet,omitzero"`
	Storage         []string            `json:"storage,omitempty"`
	// SmokeChecks shape no disk, but it must pass them.
	SmokeChecks []SiteCheck `json:"smoke_checks,omitempty"`
	// PackerVariables has only their names, since any value may be a secret.
	PackerVariables []string `json:"packer_variables,omitempty"`
}

// Withheld stands in Settings for a value whose name suggests a secret.
const Withheld = "(withheld)"

// AptRepository is a further source of packages. Its key is among Inputs.Local.
type AptRepository struct {
	Name       string   `json:"name"`
	URL        string   `json:"url"`
	Suite      string   `json:"suite"`
	Components []string `json:"components,omitempty"`
}

// PlacedFile is one of the catalog's files. Inputs.Local has its digest.
type PlacedFile struct {
	Path  string `json:"path"`
	Mode  string `json:"mode"`  // 0644
	Owner string `json:"owner"` // 0:0
}

// Commit is the state of the catalog's git repository when a record was written.
// Nothing depends on it: a later commit that asks for the same image leaves the record as it is.
type Commit struct {
	ID string `json:"commit"`
	// Modified says that the catalog, the lock or a file of the image was not as in that commit.
	Modified bool `json:"modified,omitempty"`
}
