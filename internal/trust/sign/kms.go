package sign

import (
	"bytes"
	"context"
	"fmt"

	"github.com/sigstore/sigstore/pkg/cryptoutils"
	"github.com/sigstore/sigstore/pkg/signature/options"

	"github.com/nodekiln/nodekiln/internal/client/transit"
)

// InKMS signs with a key that never leaves its server.
func InKMS(remote *transit.Key) (*Signer, error) {
	var k key
	public, err := cryptoutils.UnmarshalPEMToPublicKey(remote.Public)
	if err != nil {
		err = errUnsupported // Ed25519 does not come in PEM
	} else {
		k, err = newKey(public)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", remote, err)
	}
	sign := func(ctx context.Context, sum []byte) ([]byte, error) {
		signed, err := remote.Sign(ctx, sum)
		if err == nil && k.verifier.VerifySignature(bytes.NewReader(signed), nil, options.WithDigest(sum)) != nil {
			err = fmt.Errorf("%s signs with another key than a moment ago; run this again", remote)
		}
		return signed, err
	}
	return &Signer{privateKey{sign, k}, k}, nil
}

// WritePublic writes the public half of such a key. It never overwrites a file.
func WritePublic(path string, remote *transit.Key) error {
	if _, err := InKMS(remote); err != nil {
		return err
	}
	return writeNew(path, remote.Public, 0o644)
}
