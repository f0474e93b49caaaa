package runner

// TaggedDisk is an empty disk that Nova's metadata lists under a tag.
type TaggedDisk struct {
	Tag  string
	Size int64
}

// A runner that builds its own machines gives both to control planes and idle ones, if the image promises links.
// Nova names a volume by its serial number, and a flavor's local disk only by its address.
var (
	Volume    = TaggedDisk{"volume", 256 << 20}
	LocalDisk = TaggedDisk{"local", 128 << 20}
)
