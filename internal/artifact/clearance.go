package artifact

// Clearance is what the gate found: the signed facts on which an image may be made usable.
// It has either a smoke record or a waiver.
type Clearance struct {
	Image  Image  `json:"image"`
	Smoke  *Smoke `json:"smoke,omitempty"`
	Key    string `json:"key"`              // fingerprint of the key that signed the disk
	Waiver string `json:"waiver,omitempty"` // the operator's reason to do without a smoke record
}

// Holds reports whether this is a whole clearance, and not one made up for a preview.
func (c Clearance) Holds() bool {
	tested := c.Smoke != nil && c.Smoke.Passed() && c.Smoke.SHA256 == c.Image.SHA256
	return c.Key != "" && (tested || c.Waiver != "")
}
