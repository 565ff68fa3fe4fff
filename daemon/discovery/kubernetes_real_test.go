//go:build real

package discovery

import (
	"testing"

	"warmpath/daemon/discovery/kubetest"
)

func TestRealKubernetes(t *testing.T) {
	c := kubetest.Start(t)
	for name, test := range kubernetesCases {
		t.Run(name, func(t *testing.T) { test(t, c.For(t)) })
	}
}
