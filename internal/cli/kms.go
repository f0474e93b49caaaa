package cli

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"

	"github.com/nodekiln/nodekiln/internal/client/transit"
	"github.com/nodekiln/nodekiln/internal/trust/sign"
)

const orKMS = ", or hashivault://NAME or openbao://NAME"

// keyIsThere leaves a key in a KMS for its server to judge.
func keyIsThere(key string) bool { return transit.IsReference(key) || exists(key) }

// privateHalf is site.key for site.pub. A key in a KMS is both halves.
func privateHalf(public string) string {
	if transit.IsReference(public) {
		return public
	}
	return strings.TrimSuffix(public, ".pub") + ".key"
}

func (a *app) transit() transit.Config {
	return transit.Config{Getenv: a.get, CAFile: a.fetch.CAFile, UserAgent: a.fetch.UserAgent}
}

func (a *app) kmsSigner(ctx context.Context, ref string) (*sign.Signer, error) {
	remote, err := transit.Open(ctx, ref, a.transit())
	if err != nil {
		return nil, err
	}
	return sign.InKMS(remote)
}

// readKeys reads public keys from files, and from the servers that hold them.
func (a *app) readKeys(ctx context.Context, places []string) (all sign.Keys, err error) {
	for _, place := range places {
		var keys sign.Keys
		var signer *sign.Signer
		if !transit.IsReference(place) {
			keys, err = sign.LoadKeys(place)
		} else if signer, err = a.kmsSigner(ctx, place); err == nil {
			keys = signer.Keys()
		}
		if err != nil {
			return nil, err
		}
		all = append(all, keys...)
	}
	return all, nil
}

// keygenInKMS takes a key that is there already, since followers need its public half all the same.
func (a *app) keygenInKMS(ctx context.Context) error {
	remote, err := transit.Create(ctx, a.privateKey, a.transit())
	if err != nil {
		return err
	}
	pair := keyPair{remote.String(), "cosign.pub"}
	if err := sign.WritePublic(pair.Public, remote); err != nil {
		return err
	}
	return answer(a, pair, func(w io.Writer) {
		say(w, "Wrote %s, to hand out. The private key stays in %s.", pair.Public, pair.Private)
	})
}

// hideTokens keeps what can sign from the programs that a release runs, such as Packer. The keys must be open by then.
func (a *app) hideTokens() error {
	if !transit.IsReference(a.privateKey) {
		return nil // the token is then the template's own
	}
	return errors.Join(os.Unsetenv("VAULT_TOKEN"), os.Unsetenv("BAO_TOKEN"))
}
