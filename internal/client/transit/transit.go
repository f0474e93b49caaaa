// Package transit signs with a key that stays in the transit engine of Vault or OpenBao.
// It takes the references and the variables that cosign takes.
package transit

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/poll"
	"github.com/nodekiln/nodekiln/internal/base/secreturl"
	"github.com/nodekiln/nodekiln/internal/base/textfile"
	"github.com/nodekiln/nodekiln/internal/base/transport"
)

// Config says how to reach the server.
type Config struct {
	Getenv            func(string) string
	CAFile, UserAgent string
	Retry             transport.Retry
}

// Key is one version of a key: the one that was the newest when it was opened.
type Key struct {
	Public []byte // in PEM

	server
	version int
}

// server is the way to a key.
type server struct {
	ref, name string
	engine    *url.URL
	header    http.Header
	client    *http.Client
	retry     transport.Retry
}

var (
	anyReference = regexp.MustCompile(`^\s*([A-Za-z][A-Za-z0-9+-]*)://`)
	keyName      = regexp.MustCompile(`^\w([\w.-]{0,254}\w)?$`)
	tokenForm    = regexp.MustCompile(`^[!-~]+$`)
)

// IsReference tells a reference to a key, of whatever service, from the name of a file.
func IsReference(text string) bool { return anyReference.MatchString(text) }

var errNoKey = errors.New("there is no such key")

// Open reads the public key.
func Open(ctx context.Context, ref string, config Config) (*Key, error) {
	s, err := connect(ref, config)
	if err != nil {
		return nil, err
	}
	return s.read(ctx)
}

// Create is Open, but makes an ECDSA P-256 key if there is none.
func Create(ctx context.Context, ref string, config Config) (*Key, error) {
	s, err := connect(ref, config)
	if err != nil {
		return nil, err
	}
	if key, err := s.read(ctx); !errors.Is(err, errNoKey) {
		return key, err
	}
	if _, err := s.call(ctx, "keys", &request{Type: "ecdsa-p256"}); err != nil {
		return nil, err
	}
	return s.read(ctx)
}

func connect(ref string, config Config) (s server, err error) {
	scheme, name, _ := strings.Cut(strings.TrimSpace(ref), "://")
	own, other := "VAULT_", "BAO_"
	switch scheme = strings.ToLower(scheme); {
	case scheme != "hashivault" && scheme != "openbao":
		return s, fmt.Errorf("a key at %.30s:// is not supported; give a file, hashivault://NAME or openbao://NAME",
			scheme)
	case !keyName.MatchString(name):
		return s, fmt.Errorf("%s:// takes only the key's name; the server is $VAULT_ADDR or $BAO_ADDR, "+
			"and the engine's path $TRANSIT_SECRET_ENGINE_PATH", scheme)
	case scheme == "openbao":
		own, other = other, own
	}
	env := func(name string) string { return strings.TrimSpace(config.Getenv(name)) }
	if env(own+"ADDR") == "" && env(other+"ADDR") != "" {
		own, other = other, own
	}
	// Either product's variables will do, but one server never gets what is meant for another.
	setting := func(name string) string {
		if second := env(other + "ADDR"); second != "" && second != env(own+"ADDR") {
			return env(own + name)
		}
		return cmp.Or(env(own+name), env(other+name))
	}
	s = server{ref: scheme + "://" + name, name: name, retry: config.Retry}
	address, err := secreturl.Parse(setting("ADDR"))
	if err != nil || address.Host == "" || address.User != nil ||
		address.Scheme != "https" && address.Scheme != "http" {
		return s, fmt.Errorf("%s: set %sADDR to the server, as in https://vault.example.org:8200", s.ref, own)
	}
	token := setting("TOKEN")
	if token == "" && env("HOME") != "" {
		text, _ := textfile.Read(filepath.Join(env("HOME"), ".vault-token"), 1<<16) // which a login leaves
		token = strings.TrimSpace(string(text))
	}
	if !tokenForm.MatchString(token) {
		return s, fmt.Errorf("%s: set %sTOKEN to one token, or log in", s.ref, own)
	}
	roots, _, err := textfile.Authorities(config.CAFile, setting("CACERT"))
	if err != nil {
		return s, fmt.Errorf("%s: %w", s.ref, err)
	}
	s.engine = address.JoinPath("v1", cmp.Or(env("TRANSIT_SECRET_ENGINE_PATH"), "transit"))
	s.header = http.Header{"X-Vault-Token": {token}, "X-Vault-Request": {"true"}, "User-Agent": {config.UserAgent}}
	if namespace := setting("NAMESPACE"); namespace != "" {
		s.header.Set("X-Vault-Namespace", namespace)
	}
	// A standby sends its clients on to the active server.
	s.client = &http.Client{Transport: transport.New(roots), CheckRedirect: transport.SecureRedirect}
	s.client.Timeout = time.Minute
	return s, nil
}

func (s server) read(ctx context.Context) (*Key, error) {
	a, err := s.call(ctx, "keys", nil)
	if err != nil {
		return nil, err
	}
	var newest struct {
		Public string `json:"public_key"`
	}
	if json.Unmarshal(a.Data.Keys[a.Data.Latest], &newest) != nil || newest.Public == "" {
		return nil, fmt.Errorf("%s is of the type %.40q, which cannot sign; use one of ecdsa-p256", s.ref, a.Data.Type)
	}
	return &Key{[]byte(newest.Public), s, a.Data.Latest}, nil
}

func (k *Key) String() string { return k.ref }

// Sign signs a SHA-256 digest.
func (k *Key) Sign(ctx context.Context, digest []byte) ([]byte, error) {
	a, err := k.call(ctx, "sign", &request{
		Input: digest, Prehashed: true, Hash: "sha2-256", Padding: "pkcs1v15", Version: k.version,
	})
	if err != nil {
		return nil, err
	}
	signature, err := base64.StdEncoding.DecodeString(a.Data.Signature[strings.LastIndex(a.Data.Signature, ":")+1:])
	if err != nil || len(signature) == 0 {
		return nil, fmt.Errorf("%s: the server's answer has no signature", k.ref)
	}
	return signature, nil
}

type request struct {
	Type      string `json:"type,omitempty"`
	Input     []byte `json:"input,omitempty"`
	Prehashed bool   `json:"prehashed,omitempty"`
	Hash      string `json:"hash_algorithm,omitempty"`
	Padding   string `json:"signature_algorithm,omitempty"` // for RSA
	Version   int    `json:"key_version,omitempty"`
}

type answer struct {
	Errors []string
	Data   struct {
		Type, Signature string
		Latest          int                     `json:"latest_version"`
		Keys            map[int]json.RawMessage // of a symmetric key, only their times
	}
}

// call reads the key's path under an operation or, with a request, writes it. Each may be repeated.
func (s server) call(ctx context.Context, operation string, body *request) (a answer, err error) {
	address, method, right := s.engine.JoinPath(operation, s.name), http.MethodGet, "read"
	var text []byte
	if body != nil {
		method, right = http.MethodPost, "update"
		text, _ = json.Marshal(body) // plain data
	}
	err = s.retry.Do(ctx, func() (err error) {
		a, err = s.send(ctx, method, address.String(), text)
		return err
	})
	_, path, _ := strings.Cut(address.Path, "v1/")
	switch code := transport.Status(err); {
	case err == nil:
		return a, nil
	case code == http.StatusNotFound && len(a.Errors) == 0:
		err = fmt.Errorf("%w; `nodekiln keygen --key %s` makes it", errNoKey, s.ref)
	case code == http.StatusNotFound:
		err = fmt.Errorf("%w; enable a transit engine there, or set TRANSIT_SECRET_ENGINE_PATH", err)
	case code == http.StatusForbidden:
		err = fmt.Errorf("%w; the token has expired, or may not %s %s", err, right, path)
	}
	return a, fmt.Errorf("%s at %s: %w", s.ref, address.Host, err)
}

func (s server) send(ctx context.Context, method, address string, body []byte) (a answer, _ error) {
	r, err := http.NewRequestWithContext(ctx, method, address, bytes.NewReader(body))
	if err != nil {
		return a, poll.Permanent(transport.Explain(err))
	}
	r.Header = s.header.Clone()
	response, err := s.client.Do(r)
	if err != nil {
		return a, transport.Explain(err)
	}
	defer response.Body.Close()
	err = json.NewDecoder(io.LimitReader(response.Body, 16<<20)).Decode(&a)
	switch {
	case response.StatusCode/100 != 2:
		refusal := transport.Refusal(response)
		refusal.Detail = fmt.Sprintf("%.300s", strings.Join(strings.Fields(strings.Join(a.Errors, "; ")), " "))
		return a, refusal
	case err != nil && response.StatusCode != http.StatusNoContent:
		return a, fmt.Errorf("the answer is not that of Vault or OpenBao: %w", err)
	}
	return a, nil
}
