// Package vault runs a real Vault on loopback for tests, in memory and behind a CA of its own.
package vault

import (
	"context"
	"crypto/rand"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/need"
)

// Server has a transit engine at the usual path, with no key. Its token is root's.
type Server struct{ Address, Token, CAFile string }

// Env is what a client needs.
func (s Server) Env() []string {
	return []string{"VAULT_ADDR=" + s.Address, "VAULT_TOKEN=" + s.Token, "VAULT_CACERT=" + s.CAFile}
}

// Run is Vault's own command line.
func (s Server) Run(ctx context.Context, args ...string) ([]byte, error) {
	cmd := host.Command(ctx, "vault", args...)
	cmd.Env = append(s.Env(), "HOME="+filepath.Dir(s.CAFile))
	return host.Output(ctx, cmd)
}

// Start runs a server until the test ends.
func Start(t testing.TB) Server {
	t.Helper()
	need.Programs(t, "vault")
	free, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	expect.OK(t, err)
	expect.OK(t, free.Close())
	dir, address := t.TempDir(), free.Addr().String()
	s := Server{"https://" + address, expect.Secret + rand.Text(), filepath.Join(dir, "vault-ca.pem")}
	// It would also listen on the next port, for a cluster.
	expect.OK(t, os.WriteFile(filepath.Join(dir, "alone.hcl"), []byte("disable_clustering = true\n"), 0o600))

	running, stop := context.WithCancelCause(context.Background())
	cmd := host.Command(running, "vault", "server", "-dev-tls", "-dev-tls-cert-dir="+dir, "-dev-no-store-token",
		"-dev-listen-address="+address, "-config=alone.hcl")
	cmd.Dir, cmd.Env = dir, []string{"HOME=" + dir, "VAULT_DEV_ROOT_TOKEN_ID=" + s.Token}
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		stop(host.Run(running, cmd))
	}()
	t.Cleanup(func() {
		stop(nil)
		<-ended
	})
	ctx, cancel := context.WithTimeout(running, 2*time.Minute)
	defer cancel()
	for {
		_, err := s.Run(ctx, "secrets", "enable", "transit")
		if err == nil {
			return s
		} else if host.Sleep(ctx, 300*time.Millisecond) != nil {
			t.Fatalf("Vault did not start: %v\nits last answer: %v", context.Cause(ctx), err)
		}
	}
}
