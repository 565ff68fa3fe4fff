package discovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"warmpath/daemon/discovery/kube"
	"warmpath/daemon/kvevents"
)

// Kubernetes is a set of pods that are endpoints. The fields beside the query apply to all of them.
type Kubernetes struct {
	kube.Query
	// Scheme is http, the default, or https.
	Scheme   string
	Pool     string
	Role     string
	Ranks    int
	KVEvents kvevents.Source
}

// Validate reports the entry's first mistake.
func (k Kubernetes) Validate() error {
	if err := cmp.Or(k.Query.Validate(), checkScheme(k.Scheme), checkPlace(k.Pool, k.Role), k.KVEvents.Validate()); err != nil {
		return err
	}
	for _, address := range []string{k.KVEvents.Connect, k.KVEvents.Replay} {
		if address != "" && kvevents.OnHost(address, "pod") == address {
			return fmt.Errorf("kv_events %q would be the same for every pod; leave out its host, as in tcp://:5557", address)
		}
	}
	return nil
}

type kubernetesSource struct {
	config    Kubernetes
	watcher   *kube.Watcher
	normalize normalizer
}

func (s *kubernetesSource) watch(ctx context.Context, report reporter) {
	s.watcher.Run(ctx, func(engines []kube.Engine, err error) {
		if err != nil {
			report(answer{}, err)
		} else {
			report(s.answer(engines))
		}
	})
}

// answer keeps a terminating pod in the fleet, drained, so that status shows what it still has open.
func (s *kubernetesSource) answer(engines []kube.Engine) (a answer, err error) {
	c := s.config
	for _, engine := range engines {
		url, err := s.normalize(cmp.Or(c.Scheme, "http") + "://" + engine.Address.String())
		if err != nil {
			return answer{}, err
		}
		a.Endpoints = append(a.Endpoints, Endpoint{URL: url, Pool: c.Pool, Role: c.Role, Ranks: c.Ranks, KVEvents: c.KVEvents})
		if engine.Terminating {
			a.Drained = append(a.Drained, url)
		}
	}
	return a, nil
}

// answered reports whether a source knows its endpoints. One whose InferencePool is gone has none, and says why.
func answered(err error) bool { return err == nil || errors.Is(err, kube.ErrNoPool) }
