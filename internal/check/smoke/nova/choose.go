package nova

import (
	"fmt"
	"slices"
	"strings"

	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/client/openstack"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// option is a flavor or a network.
type option struct {
	id, name string
	unfit    string // why it will not do
}

// choose returns the place of the option that the user has named or, with none named, of the only one that fits.
func choose(flag, named string, options []option) (int, error) {
	fit := slice.Filter(options, func(o option) bool { return o.unfit == "" })
	meant := slice.Filter(options, func(o option) bool { return o.id == named })
	if named == "" {
		meant = fit
	} else if meant == nil {
		meant = slice.Filter(options, func(o option) bool { return o.name == named })
	}
	var problem string
	switch {
	case len(meant) == 1 && meant[0].unfit == "":
		return slices.Index(options, meant[0]), nil
	case named == "":
		problem = fmt.Sprintf("the runner nova needs --%s", flag)
	case len(meant) == 0:
		problem = fmt.Sprintf("--%s %.100q is none that this project can see", flag, named)
	case len(meant) == 1:
		problem = fmt.Sprintf("--%s %q %s", flag, named, meant[0].unfit)
	default:
		return 0, fmt.Errorf("--%s %q is the name of several; give one of the IDs %s", flag, named,
			some(slice.Map(meant, func(o option) string { return o.id })))
	}
	if len(fit) > 0 {
		return 0, fmt.Errorf("%s; use one of: %s", problem, some(slice.Map(fit, func(o option) string {
			if o.name == "" || len(slice.Filter(options, func(p option) bool { return p.name == o.name })) > 1 {
				return o.id
			}
			return o.name
		})))
	}
	why := slice.Map(options, func(o option) string { return o.name + " " + o.unfit })
	return 0, fmt.Errorf("%s, and the project has none that will do; ask the cloud's operator for one\n%s",
		problem, strings.Join(why[:min(len(why), 10)], "\n"))
}

func some(names []string) string {
	const most = 20
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}

const gib = 1 << 30

// chooseFlavor takes the image's virtual size, or 0 before that is known, and what its kubelet reserves.
func chooseFlavor(all []openstack.Flavor, named string, image int64, reserved artifact.Room) (openstack.Flavor, error) {
	// A file system keeps a tenth at most for itself. On a smaller disk, no check could tell whether the root grows.
	const cpus, memory = 2, 2048
	disk := (image+image/8+gib-1)/gib + 1
	all = slices.SortedStableFunc(slices.Values(all), func(a, b openstack.Flavor) int { return a.RAM - b.RAM })
	i, err := choose("flavor", named, slice.Map(all, func(f openstack.Flavor) option {
		o := option{id: f.ID, name: f.Name}
		switch {
		case f.VCPUs < cpus || f.RAM < memory:
			o.unfit = fmt.Sprintf("has %d vCPUs and %d MiB, where kubeadm needs %d and %d",
				f.VCPUs, f.RAM, cpus, memory)
		case f.Disk == 0:
			o.unfit = "has no root disk, and the test does not boot from a volume"
		case f.Disk < disk:
			o.unfit = fmt.Sprintf("has a disk of %d GiB, where the image needs %d to show that it grows", f.Disk, disk)
		case f.VCPUs < reserved.CPUs+1 || f.RAM < reserved.MemoryMiB+memory || f.Disk < int64(reserved.DiskGiB)+disk/2:
			o.unfit = "leaves too little for pods, beside what the catalog's kubelet reserves"
		}
		return o
	}))
	if err != nil {
		return openstack.Flavor{}, err
	}
	return all[i], nil
}

func chooseNetwork(all []openstack.Network, named, project string) (openstack.Network, error) {
	return chooseAmong(all, "network", named, func(n openstack.Network) string {
		switch {
		case len(n.Subnets) == 0:
			return "has no subnet"
		// One that is named may be open to our project by a rule that we cannot see.
		case named == "" && !n.Shared && n.Project != project:
			return "belongs to another project"
		}
		return ""
	})
}

func chooseFloating(all []openstack.Network, named string) (openstack.Network, error) {
	return chooseAmong(all, "floating-network", named, func(n openstack.Network) string {
		if !n.External {
			return "is not external"
		}
		return ""
	})
}

func chooseAmong(
	all []openstack.Network, flag, named string, unfit func(openstack.Network) string,
) (openstack.Network, error) {
	i, err := choose(flag, named, slice.Map(all, func(n openstack.Network) option {
		return option{n.ID, n.Name, unfit(n)}
	}))
	if err != nil {
		return openstack.Network{}, err
	}
	return all[i], nil
}
