// Package lock pins every input of a catalog to a URL and a digest.
package lock
