package qcow2

import (
	"io"
	"maps"
	"slices"
)

// Overlay lends a sparse file clusters that are already compressed, so that they need be neither written to
// the file nor compressed again. It hides what the file has beneath them. A nil Overlay has none.
type Overlay struct{ lent map[int64]lender } // by offset in the file

type lender struct {
	from   *Clusters
	offset int64
}

// NewOverlay returns an empty one. Several goroutines may read through it while none changes it.
func NewOverlay() *Overlay { return &Overlay{map[int64]lender{}} }

// Loan says that Size bytes of the file at At are those of some Clusters at From. All three are whole clusters.
type Loan struct{ At, From, Size int64 }

// Lend adds a loan.
func (o *Overlay) Lend(from *Clusters, l Loan) {
	for done := int64(0); done < l.Size; done += ClusterSize {
		o.lent[l.At+done] = lender{from, l.From + done}
	}
}

// Loans lists them in order, and as few as say the same.
func (o *Overlay) Loans() (loans []Loan) {
	if o == nil {
		return nil
	}
	for _, at := range slices.Sorted(maps.Keys(o.lent)) {
		l := o.lent[at]
		if o.lent[at-ClusterSize] == (lender{l.from, l.offset - ClusterSize}) {
			loans[len(loans)-1].Size += ClusterSize
		} else {
			loans = append(loans, Loan{at, l.offset, ClusterSize})
		}
	}
	return loans
}

// Settle writes into the file the lent clusters that a range of it touches, so that the range can be changed.
func (o *Overlay) Settle(file io.WriterAt, start, size int64) error {
	if o == nil {
		return nil
	}
	content := make([]byte, ClusterSize)
	for at := start &^ (ClusterSize - 1); at < start+size; at += ClusterSize {
		l, ok := o.lent[at]
		if !ok {
			continue
		}
		if _, err := l.from.ReadAt(content, l.offset); err != nil {
			return err
		}
		if _, err := file.WriteAt(content, at); err != nil {
			return err
		}
		delete(o.lent, at)
	}
	return nil
}

// stored returns the form that a lent cluster has, if that is of this compression.
func (o *Overlay) stored(at int64, c compression) (piece, bool) {
	if o != nil {
		if l, ok := o.lent[at]; ok && l.from.compression == c {
			return l.from.stored(l.offset), true
		}
	}
	return piece{}, false
}

// Over reads the file with the lent clusters in their places.
func (o *Overlay) Over(file io.ReaderAt) io.ReaderAt {
	if o == nil {
		return file
	}
	return overlaid{o, file}
}

type overlaid struct {
	*Overlay
	file io.ReaderAt
}

func (o overlaid) ReadAt(p []byte, at int64) (done int, err error) {
	for done < len(p) && err == nil {
		var n int
		within := at % ClusterSize
		part := p[done:min(len(p), done+int(ClusterSize-within))]
		if l, ok := o.lent[at-within]; ok {
			n, err = l.from.ReadAt(part, l.offset+within)
		} else {
			n, err = o.file.ReadAt(part, at)
		}
		done, at = done+n, at+int64(n)
	}
	return done, err
}
