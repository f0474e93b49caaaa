package artifact

import (
	"slices"
	"time"
)

// Outcome is how a check, or a whole smoke test, ended.
type Outcome string

// The outcomes. A check that could not run is skipped, never passed.
const (
	Passed  Outcome = "passed"
	Failed  Outcome = "failed"
	Skipped Outcome = "skipped"
)

// Smoke is smoke.json: the record of one attempt to run a cluster on an image.
type Smoke struct {
	Schema int `json:"schema"`
	Identity
	SHA256     string     `json:"sha256"`
	Result     Outcome    `json:"result"`
	Started    time.Time  `json:"started"`
	Seconds    float64    `json:"seconds"`
	Conditions Conditions `json:"conditions"`
	Checks     []Check    `json:"checks"`
}

// Conditions are what the image was booted on.
type Conditions struct {
	Accelerator string   `json:"accelerator"` // kvm or tcg
	CPUModel    string   `json:"cpu_model"`
	KernelArgs  []string `json:"kernel_args"` // added for the test only
	Firmware    string   `json:"firmware"`    // bios or uefi
	DiskBus     string   `json:"disk_bus"`    // scsi or virtio
	QEMU        string   `json:"qemu"`
}

// Check is one thing that the smoke test looked at.
type Check struct {
	Suite   string  `json:"suite"`
	Name    string  `json:"name"`
	Result  Outcome `json:"result"`
	Seconds float64 `json:"seconds"`
	Detail  string  `json:"detail,omitempty"` // what was seen
	Cause   string  `json:"cause,omitempty"`  // of a failure, as far as it can be told
}

// Passed reports whether the record as a whole, and every check in it, passed.
func (s Smoke) Passed() bool {
	return s.Result == Passed && len(s.Checks) > 0 &&
		!slices.ContainsFunc(s.Checks, func(c Check) bool { return c.Result != Passed })
}
