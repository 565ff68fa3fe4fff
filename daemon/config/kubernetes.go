package config

import (
	"cmp"

	"warmpath/daemon/discovery"
	"warmpath/daemon/discovery/kube"
	"warmpath/daemon/fleet/probe"
	"warmpath/daemon/kvevents"
)

// DiscoveryKubernetes is a set of pods that are endpoints.
type DiscoveryKubernetes struct {
	Kubeconfig    Path      `yaml:"kubeconfig"`
	Namespace     string    `yaml:"namespace"`
	InferencePool string    `yaml:"inference_pool"`
	Selector      Selector  `yaml:"selector"`
	Port          int       `yaml:"port"`
	Scheme        string    `yaml:"scheme"`
	Pool          string    `yaml:"pool"`
	Role          string    `yaml:"role"`
	Ranks         int       `yaml:"ranks"`
	KVEvents      Publisher `yaml:"kv_events"`
}

// Selector holds labels, as a Service's selector does, or else kubectl's form under the empty key.
type Selector map[string]string

func (s *Selector) setShorthand(text string) error {
	*s = Selector{"": text}
	return nil
}

func (s Selector) text() (string, error) {
	if text, ok := s[""]; ok {
		return text, nil
	}
	return kube.SelectorOf(s)
}

func (k DiscoveryKubernetes) source() discovery.Kubernetes {
	selector, _ := k.Selector.text() // the validator reports it
	return discovery.Kubernetes{
		Query:  kube.Query{Kubeconfig: string(k.Kubeconfig), Namespace: k.Namespace, InferencePool: k.InferencePool, Selector: selector, Port: k.Port},
		Scheme: k.Scheme, Pool: k.Pool, Role: k.Role, Ranks: k.Ranks, KVEvents: kvevents.Source(k.KVEvents),
	}
}

func (v *validator) kubernetes(entries []DiscoveryKubernetes) {
	first := map[kube.Query]int{}
	for i, k := range entries {
		key, source := index("discovery.kubernetes", i), k.source()
		v.atMost(key+".ranks", k.Ranks, probe.MaxRanks)
		if _, err := k.Selector.text(); !v.check(key+".selector", err) || !v.check(key, cmp.Or(source.Validate(), CheckPlace(k.Pool, k.Role))) {
			continue
		}
		if j, repeated := first[source.Query]; repeated {
			v.addf(key, "these pods are already discovery.kubernetes[%d]; keep one of the two", j)
		}
		first[source.Query] = i
	}
}
