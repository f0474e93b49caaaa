package sign

import (
	"bytes"
	"context"
	"crypto"
	"crypto/sha256"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/sigstore/cosign/v2/pkg/cosign"
	"github.com/sigstore/sigstore-go/pkg/bundle"
	sigstore "github.com/sigstore/sigstore-go/pkg/sign"
	"github.com/sigstore/sigstore/pkg/cryptoutils"
	"github.com/sigstore/sigstore/pkg/signature"
	"github.com/sigstore/sigstore/pkg/signature/options"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/base/textfile"
	"github.com/nodekiln/nodekiln/internal/client/keyless"
)

const maxKeyFile = 1 << 20

// Keys are the public keys and the identities that are trusted. A signature by any one of them counts.
type Keys []trusted

// trusted is a key or an identity.
type trusted interface {
	fmt.Stringer
	// accept verifies a bundle for the bytes with that SHA-256, and names its signer.
	accept(b *bundle.Bundle, sum []byte) (string, error)
}

type key struct {
	verifier signature.Verifier
	digest   [sha256.Size]byte // of the key in PKIX DER
}

var errUnsupported = errors.New("only ECDSA P-256 keys and RSA keys of 2048, 3072 or 4096 bits are supported; " +
	"`nodekiln keygen` makes one")

func newKey(public crypto.PublicKey) (key, error) {
	// A disk is signed by its SHA-256, which rules out keys that go with another hash.
	details, err := signature.GetDefaultAlgorithmDetails(public)
	if err != nil || details.GetHashType() != crypto.SHA256 {
		return key{}, errUnsupported
	}
	der, err := cryptoutils.MarshalPublicKeyToDER(public)
	if err != nil {
		return key{}, err
	}
	verifier, err := signature.LoadDefaultVerifier(public)
	return key{verifier, sha256.Sum256(der)}, err
}

// String is the key's fingerprint.
func (k key) String() string { return "sha256:" + hex.EncodeToString(k.digest[:]) }

// String returns the keys' fingerprints, and the identities.
func (keys Keys) String() string { return strings.Join(slice.Map(keys, trusted.String), ", ") }

// Join lists each key and identity once.
func Join(lists ...Keys) Keys {
	var all Keys
	for _, t := range slices.Concat(lists...) {
		if !slices.ContainsFunc(all, func(other trusted) bool { return other.String() == t.String() }) {
			all = append(all, t)
		}
	}
	return all
}

// Keygen writes a new key pair, or nothing. It never overwrites a file.
func Keygen(privatePath, publicPath string, password []byte) error {
	pair, err := cosign.GenerateKeyPair(func(bool) ([]byte, error) { return password, nil })
	if err != nil {
		return err
	}
	if err := writeNew(privatePath, pair.PrivateBytes, 0o600); err != nil {
		return err
	}
	if err := writeNew(publicPath, pair.PublicBytes, 0o644); err != nil {
		return errors.Join(err, os.Remove(privatePath))
	}
	return nil
}

func writeNew(path string, content []byte, mode fs.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%s exists, and a key is never overwritten; move it away, or choose another name", path)
	}
	if err != nil {
		return err
	}
	_, err = f.Write(content)
	if err = errors.Join(err, f.Sync(), f.Close()); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	return nil
}

// Signer signs with a private key, or as an identity.
type Signer struct {
	private sealer
	public  trusted
}

// sealer signs content by sum, the SHA-256 of its signed form. subject is that of the file that it is, or is about.
type sealer interface {
	Seal(ctx context.Context, content sigstore.Content, sum, subject []byte) (*bundle.Bundle, error)
}

// Keys returns the signer's public key, or its identity.
func (s *Signer) Keys() Keys { return Keys{s.public} }

// LoadSigner reads a cosign private key. It calls password only if the key has one.
func LoadSigner(path string, password func() ([]byte, error)) (*Signer, error) {
	blocks, err := readPEM(path)
	if err != nil {
		return nil, err
	}
	switch kind := blocks[0].Type; {
	case kind == cosign.SigstorePrivateKeyPemType, kind == cosign.CosignPrivateKeyPemType:
	case strings.HasSuffix(kind, "PUBLIC KEY"):
		return nil, fmt.Errorf("%s is a public key, but signing needs the private one, usually cosign.key", path)
	default:
		return nil, fmt.Errorf("%s is not a cosign private key (it holds %q); "+
			"convert it with `cosign import-key-pair`, or run `nodekiln keygen`", path, kind)
	}
	encrypted := pem.EncodeToMemory(blocks[0])
	private, err := cosign.LoadPrivateKey(encrypted, nil, nil)
	if wrongPassword(err) && password != nil {
		secret, askErr := password()
		if askErr != nil {
			return nil, fmt.Errorf("%s needs a password, which COSIGN_PASSWORD can give: %w", path, askErr)
		}
		private, err = cosign.LoadPrivateKey(encrypted, secret, nil)
	}
	if wrongPassword(err) {
		return nil, fmt.Errorf("%s: wrong password; set COSIGN_PASSWORD to the one that the key was made with", path)
	}
	if err != nil {
		return nil, fmt.Errorf("%s is damaged: %w", path, err)
	}
	public, err := private.PublicKey()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	k, err := newKey(public)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	sign := func(_ context.Context, sum []byte) ([]byte, error) {
		return private.SignMessage(bytes.NewReader(nil), options.WithDigest(sum))
	}
	return &Signer{privateKey{sign, k}, k}, nil
}

// wrongPassword goes by the text because the library has no error value for it.
func wrongPassword(err error) bool {
	return err != nil && strings.Contains(err.Error(), "decryption failed")
}

// LoadKeys reads public keys. A file may hold several.
func LoadKeys(paths ...string) (Keys, error) {
	if len(paths) == 0 {
		return nil, errors.New("no public key was given; name one with --key")
	}
	var keys Keys
	for _, path := range paths {
		blocks, err := readPEM(path)
		if err != nil {
			return nil, err
		}
		for _, block := range blocks {
			if strings.HasSuffix(block.Type, "PRIVATE KEY") {
				return nil, fmt.Errorf("%s is a private key, but verifying needs the public one, usually cosign.pub",
					path)
			}
			public, err := cryptoutils.UnmarshalPEMToPublicKey(pem.EncodeToMemory(block))
			if err != nil {
				return nil, fmt.Errorf("%s is not a public key: %w", path, err)
			}
			k, err := newKey(public)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", path, err)
			}
			keys = append(keys, k)
		}
	}
	return keys, nil
}

// readPEM returns at least one block.
func readPEM(path string) ([]*pem.Block, error) {
	text, err := textfile.Read(path, maxKeyFile)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w; name the key with --key, or make a pair with `nodekiln keygen`", err)
	}
	if err != nil {
		return nil, err
	}
	var blocks []*pem.Block
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		blocks = append(blocks, block)
	}
	if len(blocks) == 0 {
		return nil, fmt.Errorf("%s holds no whole key: expected PEM text, from a line -----BEGIN to a line -----END",
			path)
	}
	return blocks, nil
}

// identity is trusted as a key is.
type identity struct{ *keyless.Verifier }

func (id identity) accept(b *bundle.Bundle, sum []byte) (string, error) {
	signer, err := id.Verify(b, sum)
	return signer.String(), err
}

// Identities trusts the keyless signatures of the wanted identities.
func Identities(ctx context.Context, from *keyless.Sigstore, wanted ...keyless.Wanted) (Keys, error) {
	var keys Keys
	for _, w := range wanted {
		verifier, err := from.Verifier(ctx, w)
		if err != nil {
			return nil, err
		}
		keys = append(keys, identity{verifier})
	}
	return keys, nil
}

// Keyless signs with the identity that the environment has.
func Keyless(ctx context.Context, with *keyless.Sigstore) (*Signer, error) {
	signer, err := with.Signer(ctx)
	if err != nil {
		return nil, err
	}
	return &Signer{signer, identity{signer.Verifier()}}, nil
}

// KeepFromGit names a private key that is about to be written in the .gitignore of its folder.
// That holds for a repository that is made later, too, and no rule in a folder above can undo it.
func KeepFromGit(ctx context.Context, key string) error {
	if _, err := os.Lstat(key); err == nil {
		return nil // there will be no new key
	}
	folder, name := filepath.Dir(key), filepath.Base(key)
	switch {
	case key == "" || strings.ContainsAny(name, "\r\n") || strings.HasSuffix(key, "/"):
		return fmt.Errorf("%q is no name for a key's file; give one such as cosign.key", key)
	case tracked(ctx, folder, name):
		return fmt.Errorf("git tracks %s, and would commit the new key too; run `git rm --cached %[1]s` first", key)
	}
	list := filepath.Join(folder, ".gitignore")
	if err := ignore(list, "/"+patternCharacter.ReplaceAllString(name, `\$0`)); err != nil {
		return fmt.Errorf("keeping the key out of git: %w; fix that, or name a key in another folder", err)
	}
	return nil
}

var patternCharacter = regexp.MustCompile(`[\\*?\[ ]`)

// tracked is false where there is no git, or no repository.
func tracked(ctx context.Context, folder, name string) bool {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	git := host.Command(ctx, "git", "-C", folder, "--literal-pathspecs", "ls-files", "--error-unmatch", "--", name)
	return host.Run(ctx, git) == nil
}

// ignore makes a pattern the last line of a list, since a later line could take it back.
func ignore(list, pattern string) error {
	if info, err := os.Lstat(list); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is no regular file, so git does not read it", list)
	}
	text, err := os.ReadFile(list)
	if errors.Is(err, fs.ErrNotExist) {
		err = os.MkdirAll(filepath.Dir(list), 0o755)
	}
	line := pattern + "\n"
	if err != nil || strings.HasSuffix("\n"+string(text), "\n"+line) {
		return err
	}
	if len(text) > 0 && !bytes.HasSuffix(text, []byte("\n")) {
		line = "\n" + line
	}
	f, err := os.OpenFile(list, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
	if err != nil {
		return err
	}
	_, err = f.WriteString(line)
	return errors.Join(err, f.Sync(), f.Close())
}
