package manifests

import "embed"

// Node holds the files that go into an image, in one folder for each moment
// or condition: system (before packages are installed), bootstrap (then too,
// but not on a base disk), release, cpu (above the lowest baseline) and boot
// (last). A name that ends in .tmpl is a text/template; one that comes out
// blank is left out.
//
//go:embed node
var Node embed.FS
