// Package runner is all that the smoke test knows of where its machines run. A runner makes machines;
// the test logs in to them as a Guest, and makes a cluster of them in the same way on each runner.
package runner

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// The firmwares and disk buses that the test asks for by itself.
const (
	BIOS   = "bios"
	UEFI   = "uefi"
	SCSI   = "scsi"
	Virtio = "virtio"
)

var (
	// ErrNoBaseline says that a runner has no CPU of an image's baseline. The suites are then skipped.
	ErrNoBaseline = errors.New("not tested at its baseline")
	// ErrPoweredOff is the only reason for a machine's end that counts against the image.
	ErrPoweredOff = errors.New("the machine powered itself off")
	// ErrStarved is the excuse of machines that have had too little CPU time. It covers only what slowness can cause.
	ErrStarved = errors.New("the host is too busy for the test")
	// ErrCrowded is that of machines that take the time from one another. It covers only what has timed out.
	ErrCrowded = fmt.Errorf("%w, whose machines compete for its cores", ErrStarved)
)

// Lines on the console that the test and its runners both know.
const (
	// UserDataMarker shows that cloud-init has our user data.
	UserDataMarker = "nodekiln-smoke: user data is running"
	// NoConsole is what a runner writes in place of a console that it cannot see, once the SSH server answers.
	NoConsole = "nodekiln-smoke: the console shows nothing, but the SSH server answers"
)

var (
	// LoginPrompt shows that a machine has booted far enough to let people in.
	LoginPrompt = regexp.MustCompile(`\S login: `)
	// WorthALogin matches the lines after which to try one.
	WorthALogin = regexp.MustCompile(UserDataMarker + "|" + NoConsole + "|" + LoginPrompt.String())
	// MetadataDead is how cloud-init says that it has asked the metadata service in vain.
	MetadataDead = regexp.MustCompile(`No active metadata service|no response from urls|Giving up on OpenStack md`)
	// UserSpace shows that the kernel has started init.
	UserSpace = regexp.MustCompile(`systemd\[1\]: |\[ +OK +\] |Cloud-init v\. |` + WorthALogin.String())
)

// Runner is a place where machines run. No error of its own counts against an image.
type Runner interface {
	// Preflight names what is lacking for any test with that firmware, and how to get it.
	Preflight(firmware string) error
	// CanBoot says why there can be no machine with that hardware.
	CanBoot(artifact.Hardware) error
	// CanRun says why there can be no machine with exactly that CPU baseline. It may wrap ErrNoBaseline.
	CanRun(baseline string) error
	// Start returns a cluster with no machine. Its machines end with ctx.
	Start(context.Context, Plan) (Cluster, error)
	// Fallback returns the runner with which to begin again after an error, or nil.
	Fallback(ctx context.Context, err error) Runner
}

// Plan says what a cluster is for.
type Plan struct {
	Dir      string // for its files
	From     Source // of its first machine
	Machines int    // the most that it will have had
}

// Cluster is machines that reach one another.
type Cluster interface {
	Info() Info
	// Add starts a machine, which gets the next of the Addresses.
	Add(MachineSpec) (Machine, error)
	// Close ends the machines, and returns when nothing is left of the cluster.
	Close()
}

// Info is what a machine's user data must know before any machine runs.
type Info struct {
	Accelerator string   // for the record, if it is known beforehand
	Addresses   []string // of all the machines that there may be
	// Endpoint is the first machine's address, or a spare one that stands for the control plane's load balancer.
	Endpoint string
	// Gateway and NameServer stand in for those that the network does not offer. Nothing need answer there.
	Gateway, NameServer string
	Network             *Network // nil unless the runner makes the network

	// Foreign says that the machines are built as the image's record asks, whatever their MachineSpec
	// says of hardware, and that their network may carry packets between their own addresses alone.
	Foreign  bool
	Prefix   string         // of the machines' names, where others' are in sight
	DiskSize int64          // of every machine, where its MachineSpec cannot choose
	Taken    []netip.Prefix // the addresses that pods and Services must keep clear of
}

// Emulated is the Accelerator for which the test forgives one kernel crash.
const Emulated = "tcg"

// Source is an image and the path of its disk, which is never written to.
type Source struct {
	Disk string
	ID   string // of the same bytes in Glance, for a runner in a cloud
	artifact.Image
}

// MachineSpec describes a machine.
type MachineSpec struct {
	Hostname     string
	From         Source
	DiskSize     int64
	Hardware     artifact.Hardware
	ControlPlane bool // it needs more CPUs and memory
	UserData     []byte

	// These are only for a runner with a Network.
	MetadataService bool // in place of a config drive
	Static          bool // its address comes from network_data.json, in place of DHCP
	Idle            bool // it only has to boot, and to let us in
}

// Machine is a virtual machine that has been started.
type Machine interface {
	// Context ends when the machine does, with the reason as its cause.
	Context() context.Context
	// Console is the first serial port.
	Console() *Console
	// DialSSH connects to the machine's SSH server. It is the Guest that makes sure who answers.
	DialSSH(context.Context) (net.Conn, error)
	// Conditions say what it runs on. Their KernelArgs are those that it was offered.
	Conditions() artifact.Conditions
	// Stop ends the machine, and returns when it is gone.
	Stop()
}

// Excuser is a Machine in a place that may fail it in ways of its own.
type Excuser interface {
	// Excuse follows a failed check. It is nil only if the place is seen to have done its part.
	Excuse(context.Context) error
}

// Remote is a Machine in a place that its runner does not control.
type Remote interface {
	Excuser
	// Meet follows the first login. It learns what the machine runs on, and says where its user data came from.
	// If the place is not fit for the test, the machine ends.
	Meet(context.Context, *Guest) (source string, err error)
}
