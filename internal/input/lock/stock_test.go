package lock

import (
	"os"
	"testing"

	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/test/expect"
)

func TestAStockVerifiesAFileWhenItIsAskedFor(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	img := w.image("1.34.3")
	in := w.inputs(w.resolve(nil, Options{}, img), img)
	w.emptyCache()
	_, err := Gather(t.Context(), w.client(), img, in)
	expect.OK(t, err)
	client, damaged, gone := w.client(), in.Downloads[0].SHA256, in.System.Packages[0].SHA256
	intact := func(sum string) bool {
		got, _ := artifact.HashFile(t.Context(), client.Path(sum))
		return got == sum
	}
	expect.Equal(t, "what was gathered is there", intact(damaged) && intact(gone), true)

	expect.OK(t, os.WriteFile(client.Path(damaged), []byte("damaged"), 0o644))
	stock, err := Gather(t.Context(), client, img, in)
	expect.OK(t, err)
	expect.Equal(t, "a file was read that nobody asked for", intact(damaged), false)
	expect.OK(t, os.Remove(client.Path(gone)))
	for _, sum := range []string{damaged, gone} {
		path, err := stock.Path(t.Context(), sum)
		expect.OK(t, err)
		expect.Equal(t, "the file is intact", path == client.Path(sum) && intact(sum), true)
	}
	_, err = stock.Path(t.Context(), artifact.Hash(nil))
	expect.Error(t, err, "no input of the image")
}
