package madeup

import (
	"context"
	"testing"

	"github.com/nodekiln/nodekiln/internal/disk/pack"
)

// Packs is an empty cache for the downloads at paths, which are by SHA-256.
func Packs(t testing.TB, paths map[string]string) *pack.Cache {
	c := &pack.Cache{Dir: t.TempDir(), Work: t.TempDir(), Downloads: downloads(paths)}
	t.Cleanup(c.Close)
	return c
}

type downloads map[string]string

func (d downloads) Path(_ context.Context, sha256 string) (string, error) { return d[sha256], nil }
