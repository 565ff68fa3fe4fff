// Package kubernetes holds the manifests that run warmpath in a cluster.
package kubernetes
