package sign_test

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nodekiln/nodekiln/internal/client/transit"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/internal/trust/gate"
	"github.com/nodekiln/nodekiln/internal/trust/sign"
	"github.com/nodekiln/nodekiln/test/expect"
	"github.com/nodekiln/nodekiln/test/signed"
	"github.com/nodekiln/nodekiln/test/vault"
)

func TestKeysInVault(t *testing.T) {
	server := vault.Start(t)
	for _, setting := range server.Env() {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value) // for cosign
	}
	_, cosign := realCosign(t)
	administer := func(args ...string) string {
		out, err := server.Run(t.Context(), args...)
		expect.OK(t, err)
		return string(out)
	}
	open := func(ref string, env ...string) (*sign.Signer, error) {
		remote, err := transit.Open(t.Context(), ref, transit.Config{Getenv: func(name string) (value string) {
			for _, setting := range slices.Concat(server.Env(), env) {
				if rest, ok := strings.CutPrefix(setting, name+"="); ok {
					value = rest
				}
			}
			return value
		}})
		if err != nil {
			return nil, err
		}
		return sign.InKMS(remote)
	}
	signer := func(ref string, env ...string) *sign.Signer {
		s, err := open(ref, env...)
		expect.OK(t, err)
		return s
	}
	expect.OK(t, cosign("generate-key-pair", "--kms", "hashivault://ecdsa"))
	for name, kind := range map[string]string{"rsa": "rsa-2048", "aes": "aes256-gcm96", "ed": "ed25519"} {
		administer("write", "transit/keys/"+name, "type="+kind)
	}

	t.Log("cosign verifies what we sign. By an RSA key's reference it has Vault expect PSS, which neither signs with.")
	expect.OK(t, cosign("public-key", "--key", "hashivault://rsa", "--outfile", "rsa.pub"))
	for name, keys := range map[string][2]string{"ecdsa": {"hashivault://ecdsa", "rsa.pub"}, "rsa": {"rsa.pub", "hashivault://ecdsa"}} {
		right, wrong := keys[0], keys[1]
		b := signed.NewBuild(t, "disk")
		b.Sign(signer("openbao://" + name))
		verify := func(command, key, bundle string, more ...string) error {
			return cosign(append([]string{command, "--key", key, "--bundle", bundle, "--insecure-ignore-tlog", "--trusted-root", "root.json", b.Disk()}, more...)...)
		}
		expect.OK(t, verify("verify-blob", right, b.Disk()+artifact.SignatureSuffix))
		expect.OK(t, verify("verify-blob-attestation", right, b.Folder.File(artifact.SmokeAttestation), "--type", artifact.SmokePredicate))
		expect.Error(t, verify("verify-blob", wrong, b.Disk()+artifact.SignatureSuffix), "verif")
	}

	t.Log("The gate takes what cosign signs.")
	b, before := signed.NewBuild(t, "disk"), signer("hashivault://ecdsa")
	b.Sign(before)
	expect.OK(t, cosign("sign-blob", "--yes", "--key", "hashivault://ecdsa", "--bundle", b.Disk()+artifact.SignatureSuffix,
		"--signing-config", "signing.json", "--trusted-root", "root.json", b.Disk()))
	_, err := gate.Approve(t.Context(), b.Folder, before.Keys(), gate.Waiver{})
	expect.OK(t, err)

	t.Log("A run keeps its version of a key that is rotated meanwhile. The next takes the new one, and trusts only that.")
	administer("write", "-force", "transit/keys/ecdsa/rotate")
	bundle, err := before.SignBlob(t.Context(), []byte("index"))
	expect.OK(t, err)
	_, err = before.Keys().VerifyBlob([]byte("index"), bundle)
	expect.OK(t, err)
	_, err = signer("hashivault://ecdsa").Keys().VerifyBlob([]byte("index"), bundle)
	expect.Error(t, err, "wrong key")

	t.Log("The manual's policy is enough, and for that key alone.")
	home := t.TempDir()
	signed.Write(t, filepath.Join(home, "policy"), `path "transit/keys/rsa" { capabilities = ["read"] }
path "transit/sign/rsa" { capabilities = ["update"] }`)
	administer("policy", "write", "signs", filepath.Join(home, "policy"))
	signed.Write(t, filepath.Join(home, ".vault-token"), administer("token", "create", "-policy=signs", "-field=token")+"\r\n")
	loggedIn := []string{"VAULT_TOKEN=", "HOME=" + home}
	_, err = signer("hashivault://rsa", loggedIn...).SignBlob(t.Context(), nil)
	expect.OK(t, err)

	for want, args := range map[string][]string{
		"may not read transit/keys/ecdsa":      append([]string{"hashivault://ecdsa"}, loggedIn...),
		"the token has expired":                {"hashivault://ecdsa", "VAULT_TOKEN=" + expect.Secret},
		"set VAULT_TOKEN to one token":         {"hashivault://ecdsa", "VAULT_TOKEN=" + expect.Secret + "\nmore"},
		"set BAO_TOKEN":                        {"openbao://ecdsa", "BAO_ADDR=" + server.Address + "/another"},
		"set VAULT_ADDR":                       {"hashivault://ecdsa", "VAULT_ADDR="},
		"set BAO_ADDR":                         {"openbao://ecdsa", "BAO_ADDR=https://me:" + expect.Secret + "@127.0.0.1"},
		"--ca-file":                            {"hashivault://ecdsa", "VAULT_CACERT="},
		"`nodekiln keygen --key openbao://no`": {"openbao://no"},
		"enable a transit engine":              {"hashivault://ecdsa", "TRANSIT_SECRET_ENGINE_PATH=elsewhere"},
		`"aes256-gcm96", which cannot sign`:    {"hashivault://aes"},
		"only ECDSA P-256":                     {"hashivault://ed"},
		"takes only the key's name":            {"hashivault://me:" + expect.Secret + "@host/../sys"},
		"awskms:// is not supported":           {"awskms:///" + expect.Secret},
	} {
		_, err := open(args[0], args[1:]...)
		expect.Error(t, err, want)
	}
}
