package daemon

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"

	"warmpath/daemon/admin"
	"warmpath/daemon/admin/api"
	"warmpath/daemon/config"
	"warmpath/daemon/membership"
	"warmpath/daemon/state"
)

// Add adds an endpoint, changes the pool and role of one that it added, or brings back a removed one.
func (b backend) Add(_ context.Context, target api.Target) ([]api.Endpoint, error) {
	b.changing.Lock()
	defer b.changing.Unlock()
	url, err := config.NormalizeURL(target.URL)
	if err != nil {
		return nil, refusal(err)
	}
	edit, err := b.currentSources().Add(state.Endpoint{URL: url, Pool: target.Pool, Role: target.Role, KVEvents: target.KVEvents})
	if err != nil {
		return nil, refusal(err)
	}
	return b.apply(edit, url)
}

// Remove takes an endpoint out, and keeps it out if the configuration or discovery still names it.
func (b backend) Remove(_ context.Context, target api.Target) ([]api.Endpoint, error) {
	b.changing.Lock()
	defer b.changing.Unlock()
	url, err := config.NormalizeURL(target.URL)
	if err != nil {
		return nil, refusal(err)
	}
	removed := b.endpointsAt(url)
	if len(removed) == 0 {
		return nil, refusal(membership.Unknown(target.URL))
	}
	edit, err := b.currentSources().Remove(url)
	if err != nil {
		return nil, refusal(err)
	}
	_, err = b.apply(edit)
	for i := range removed {
		removed[i].State = api.StateRemoved
	}
	return removed, err
}

// Drain closes endpoints to new requests: on every balancer if etcd is configured, else on this one.
func (b backend) Drain(ctx context.Context, target api.Target) ([]api.Endpoint, error) {
	urls, err := membership.Match(target.URL, b.fleet.URLs())
	if err != nil {
		return nil, refusal(err)
	}
	if target.Move && !b.settings.Load().Streams.Resume {
		return nil, admin.Errorf(http.StatusConflict, "resume_off", "nothing was drained: moving streams needs streams.resume in the configuration")
	}
	if b.discovery.Shared() {
		drain := b.discovery.Drain
		if target.Move {
			drain = b.discovery.DrainAndMove
		}
		if err := drain(ctx, urls...); err != nil {
			return nil, notShared(err)
		}
		return b.endpointsAt(urls...), nil
	}
	edit, err := b.currentSources().Drain(urls, target.Move)
	if err != nil {
		return nil, refusal(err)
	}
	return b.apply(edit, urls...)
}

// Undrain undoes Drain, even for an endpoint that has since left the fleet.
func (b backend) Undrain(ctx context.Context, target api.Target) ([]api.Endpoint, error) {
	urls, err := membership.Match(target.URL, slices.AppendSeq(b.fleet.URLs(), maps.Keys(b.currentSources().Drained())))
	if err != nil {
		return nil, refusal(err)
	}
	if b.discovery.Shared() {
		if err := b.discovery.Undrain(ctx, urls...); err != nil {
			return nil, notShared(err)
		}
	}
	return b.apply(membership.Undrain(urls), urls...)
}

func (b backend) currentSources() membership.Sources { return b.sources(b.settings.Load().Config) }

// apply stores an edit, puts it in force, and describes the endpoints at urls.
func (b backend) apply(edit membership.Edit, urls ...string) ([]api.Endpoint, error) {
	if _, err := b.store.Update(edit); err != nil {
		return nil, admin.Errorf(http.StatusInternalServerError, "not_stored", "nothing was changed, because it could not be stored: %v", err)
	}
	b.syncFleet()
	return b.endpointsAt(urls...), b.passOnChange()
}

func (b backend) Endpoints() []api.Endpoint { return b.endpointsAt(b.fleet.URLs()...) }

func (b backend) endpointsAt(urls ...string) []api.Endpoint {
	endpoints := b.fleet.Endpoints(urls)
	for i := range endpoints {
		// Others count by URL, so an engine's first rank stands for all of them.
		if e := &endpoints[i]; i == 0 || endpoints[i-1].URL != e.URL {
			// A predecessor reports through etcd too, so these overlap.
			e.InflightElsewhere = max(b.discovery.Elsewhere(e.URL), b.process.Elsewhere(e.URL))
			e.Unconfirmed = b.discovery.Unconfirmed(e.URL)
		}
	}
	return endpoints
}

// refusal gives a refused change its status and code.
func refusal(err error) error {
	switch {
	case errors.Is(err, membership.ErrUnknown):
		return admin.Errorf(http.StatusNotFound, "unknown_endpoint", "%v", err)
	case errors.Is(err, membership.ErrConfigured):
		return admin.Errorf(http.StatusConflict, "endpoint_configured", "%v", err)
	case errors.Is(err, membership.ErrFull):
		return admin.Errorf(http.StatusConflict, "too_many_endpoints", "%v", err)
	}
	return admin.Errorf(http.StatusBadRequest, "invalid_endpoint", "%v", err)
}

func notShared(err error) error {
	return admin.Errorf(http.StatusServiceUnavailable, "not_shared", "%v", err)
}
