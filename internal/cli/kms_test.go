package cli

import (
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/nodekiln/nodekiln/test/vault"
)

func TestAKeyInVault(t *testing.T) {
	server := vault.Start(t)
	testscript.Run(t, testscript.Params{
		Files: []string{"testdata/kms.txtar"}, RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Vars = append(env.Vars, "VAULT_ADDR="+server.Address, "VAULT_TOKEN="+server.Token,
				"NODEKILN_CA_FILE="+server.CAFile, "NODEKILN_CACHE="+env.WorkDir+"/cache")
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){"exits": exits, "built": built, "smoked": smoked},
	})
}
