// Package catalog reads versions.yaml and works out which images it asks for.
package catalog
