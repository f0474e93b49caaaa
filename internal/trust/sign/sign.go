// Package sign signs an image and the evidence about it, and verifies both.
// It writes cosign's keys and Sigstore's bundles. With a key in a file, it needs no network.
package sign

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	protobundle "github.com/sigstore/protobuf-specs/gen/pb-go/bundle/v1"
	protocommon "github.com/sigstore/protobuf-specs/gen/pb-go/common/v1"
	"github.com/sigstore/sigstore-go/pkg/bundle"
	"github.com/sigstore/sigstore-go/pkg/root"
	sigstore "github.com/sigstore/sigstore-go/pkg/sign"
	"github.com/sigstore/sigstore-go/pkg/verify"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/nodekiln/nodekiln/internal/base/textfile"
	"github.com/nodekiln/nodekiln/internal/client/keyless"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
)

// Sign signs the disk and attests the evidence beside it. It returns the paths
// that it wrote: none, if this key or identity has already signed the same content.
func (s *Signer) Sign(ctx context.Context, dir artifact.Dir) (written []string, err error) {
	img, err := dir.Built(ctx)
	if err != nil {
		return nil, err
	}
	// Everything is prepared first, so that a refusal leaves the folder as it was.
	updates, err := s.prepare(ctx, signedBy(s.Keys(), dir.Disk(img), img.SHA256))
	if err == nil {
		err = keepFailures(dir, img.SHA256)
	}
	if err != nil {
		return nil, err
	}
	for _, u := range updates {
		if u.bundle.Bundle == nil {
			if err := os.Remove(u.path); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return written, err
			}
			continue
		}
		text, err := u.bundle.encode()
		if err == nil {
			err = artifact.WriteFile(u.path, text)
		}
		if err != nil {
			return written, err
		}
		written = append(written, u.path)
	}
	return written, nil
}

// update is a bundle to write, or with none, a path to clear.
type update struct {
	path   string
	bundle envelope
}

func (s *Signer) prepare(ctx context.Context, f folder) (updates []update, err error) {
	if _, err := f.signature(); err != nil {
		signed, err := s.signDigest(ctx, f.digest)
		if err != nil {
			return nil, err
		}
		updates = append(updates, update{f.disk + artifact.SignatureSuffix, signed})
	}
	disk := subject{Name: filepath.Base(f.disk)}
	disk.Digest.SHA256 = f.digest
	for _, kind := range artifact.Kinds() {
		text, err := f.plain(kind)
		if err != nil {
			return nil, err
		}
		u := update{path: f.file(kind.Attestation)}
		if text != nil {
			if _, _, err := f.evidence(kind); err == nil {
				continue
			}
			if u.bundle, err = s.attest(ctx, disk, kind.Predicate, text); err != nil {
				return nil, fmt.Errorf("attesting %s: %w", f.file(kind.File), err)
			}
			if _, err := f.signer(u.bundle); err != nil {
				return nil, fmt.Errorf("%s is JSON that Sigstore's verifier refuses; does it repeat a key?",
					f.file(kind.File))
			}
		}
		updates = append(updates, u)
	}
	return updates, nil
}

// keepFailures is for an attestation that is about to go with its deleted smoke record.
func keepFailures(dir artifact.Dir, sha256 string) error {
	claimed := ClaimedFailures(dir, sha256)
	if _, gone := os.Stat(dir.File(artifact.SmokeFile)); gone != nil && len(claimed) > 0 {
		kept, err := dir.Failures(sha256)
		if err != nil {
			return err
		}
		return dir.KeepFailures(sha256, kept.With(claimed))
	}
	return nil
}

// SignBlob returns a Sigstore bundle for content, as `cosign sign-blob` would.
func (s *Signer) SignBlob(ctx context.Context, content []byte) ([]byte, error) {
	signed, err := s.signDigest(ctx, artifact.Hash(content))
	if err != nil {
		return nil, err
	}
	return signed.encode()
}

const (
	bundleType    = "application/vnd.dev.sigstore.bundle.v0.3+json"
	statementType = "https://in-toto.io/Statement/v1"

	maxEvidence = 32 << 20
	maxBundle   = 2 * maxEvidence // a bundle holds its evidence in base64
)

// statement is an in-toto statement: a predicate about the files that are its subjects.
type statement struct {
	Type          string          `json:"_type"`
	Subject       []subject       `json:"subject"`
	PredicateType string          `json:"predicateType"`
	Predicate     json.RawMessage `json:"predicate"`
}

type subject struct {
	Name   string `json:"name"`
	Digest struct {
		SHA256 string `json:"sha256"`
	} `json:"digest"`
}

// signDigest signs by digest, so that a disk is never in memory.
func (s *Signer) signDigest(ctx context.Context, digest string) (envelope, error) {
	sum, err := hex.DecodeString(digest)
	if err != nil {
		return envelope{}, err
	}
	b, err := s.private.Seal(ctx, &sigstore.PlainData{}, sum, sum)
	return envelope{b}, err
}

func (s *Signer) attest(ctx context.Context, about subject, predicateType string, predicate []byte) (envelope, error) {
	disk, err := hex.DecodeString(about.Digest.SHA256)
	if err != nil {
		return envelope{}, err
	}
	payload, err := json.Marshal(statement{statementType, []subject{about}, predicateType, predicate})
	if err != nil {
		return envelope{}, err
	}
	content := &sigstore.DSSEData{Data: payload, PayloadType: bundle.IntotoMediaType}
	sum := sha256.Sum256(content.PreAuthEncoding())
	b, err := s.private.Seal(ctx, content, sum[:], disk)
	return envelope{b}, err
}

// privateKey seals with no log or authority.
type privateKey struct {
	sign   func(ctx context.Context, sum []byte) ([]byte, error)
	public key
}

func (k privateKey) Seal(ctx context.Context, content sigstore.Content, sum, _ []byte) (*bundle.Bundle, error) {
	signed, err := k.sign(ctx, sum)
	if err != nil {
		return nil, err
	}
	hint := &protocommon.PublicKeyIdentifier{Hint: base64.StdEncoding.EncodeToString(k.public.digest[:])}
	proto := &protobundle.Bundle{
		MediaType: bundleType,
		VerificationMaterial: &protobundle.VerificationMaterial{
			Content: &protobundle.VerificationMaterial_PublicKey{PublicKey: hint},
		},
	}
	content.Bundle(proto, signed, sum, protocommon.HashAlgorithm_SHA2_256)
	return bundle.NewBundle(proto)
}

func (k key) accept(b *bundle.Bundle, sum []byte) (string, error) {
	// The bundle's hint at its key is unsigned, and each tool writes its own: it is left unread.
	material := root.NewTrustedPublicKeyMaterial(func(string) (root.TimeConstrainedVerifier, error) {
		return root.NewExpiringKey(k.verifier, time.Time{}, time.Time{}), nil
	})
	verifier, err := verify.NewVerifier(material, verify.WithNoObserverTimestamps())
	if err == nil {
		_, err = verifier.Verify(b, verify.NewPolicy(verify.WithArtifactDigest("sha256", sum), verify.WithKey()))
	}
	return k.String(), err
}

// envelope is a Sigstore bundle. What it says counts only once signer has accepted it.
type envelope struct{ *bundle.Bundle }

// readEnvelope reads a bundle. With none, the error is fs.ErrNotExist.
func readEnvelope(path string) (envelope, error) {
	text, err := textfile.ReadRaw(path, maxBundle)
	if err != nil {
		return envelope{}, err
	}
	e, err := parseEnvelope(text)
	if err != nil {
		return envelope{}, fmt.Errorf("%s is not a Sigstore bundle (%w)", path, err)
	}
	return e, nil
}

func parseEnvelope(text []byte) (envelope, error) {
	var proto protobundle.Bundle
	if err := protojson.Unmarshal(text, &proto); err != nil {
		return envelope{}, err
	}
	if material := proto.GetVerificationMaterial(); material.GetPublicKey() != nil {
		// Trust rests on the key alone, so what a log or a clock adds is left unread.
		material.TlogEntries, material.TimestampVerificationData = nil, nil
	}
	b, err := bundle.NewBundle(&proto)
	return envelope{b}, err
}

func (e envelope) encode() ([]byte, error) {
	text, err := e.MarshalJSON()
	if err != nil {
		return nil, err
	}
	var out bytes.Buffer
	err = json.Indent(&out, text, "", "  ")
	return append(out.Bytes(), '\n'), err
}

// signs makes sure that the envelope is a signature of the bytes with that digest.
func (e envelope) signs(digest string) error {
	message := e.GetMessageSignature()
	if message == nil {
		return errors.New("is an attestation, not the signature of a file")
	}
	if signed := hex.EncodeToString(message.GetMessageDigest().GetDigest()); signed != digest {
		return fmt.Errorf("is for other bytes: it signs SHA-256 %s, but the image has changed to %s", signed, digest)
	}
	return nil
}

// predicate returns what the envelope attests, if that is of this type and about these bytes.
func (e envelope) predicate(predicateType, digest string) ([]byte, error) {
	dsse := e.GetDsseEnvelope()
	var s statement
	if dsse.GetPayloadType() != bundle.IntotoMediaType || json.Unmarshal(dsse.GetPayload(), &s) != nil ||
		len(s.Subject) == 0 {
		return nil, errors.New("is not an in-toto attestation")
	}
	if s.PredicateType != predicateType {
		return nil, fmt.Errorf("has the predicate type %q, not %q", s.PredicateType, predicateType)
	}
	if !slices.ContainsFunc(s.Subject, func(s subject) bool { return s.Digest.SHA256 == digest }) {
		return nil, fmt.Errorf("is for other bytes: it is about SHA-256 %q, but the image's is %s",
			s.Subject[0].Digest.SHA256, digest)
	}
	return s.Predicate, nil
}

// signer returns who signed the envelope for these bytes: a key's fingerprint, or an identity.
// The advice says how to name another key.
func (e envelope) signer(keys Keys, digest, advice string) (string, error) {
	sum, err := hex.DecodeString(digest)
	if err != nil {
		return "", err
	}
	certified := e.GetVerificationMaterial().GetPublicKey() == nil
	candidates := slices.DeleteFunc(slices.Clone(keys), func(t trusted) bool {
		_, isIdentity := t.(identity)
		return isIdentity != certified
	})
	for _, t := range candidates {
		var name string
		if name, err = t.accept(e.Bundle, sum); err == nil {
			return name, nil
		}
	}
	switch {
	case !certified && len(candidates) == 0 && len(keys) > 0:
		return "", fmt.Errorf("is signed with a key, but what is trusted is the identity %s (to accept a key too, %s)",
			keys, advice)
	case !certified:
		return "", fmt.Errorf("is not signed by the key %s: that is the wrong key (%s), or the bundle was altered",
			candidates, advice)
	case err != nil && !errors.Is(err, keyless.ErrOtherSigner):
		return "", fmt.Errorf("is refused: %w", err)
	}
	claimed, err := keyless.Claimed(e.Bundle)
	switch {
	case err != nil:
		return "", fmt.Errorf("is refused: %w", err)
	case len(candidates) == 0:
		return "", fmt.Errorf("has a keyless signature, which claims to be by %s, but only keys are trusted; "+
			"name the identity that you expect with --certificate-identity and --certificate-oidc-issuer", claimed)
	}
	return "", fmt.Errorf("is signed by %s, not by %s: "+
		"that is the wrong identity or issuer (see --certificate-identity)", claimed, candidates)
}
