package picker

import (
	"cmp"
	"context"
	"net/http"
	"net/netip"
	"strings"

	"warmpath/l7/picker/extproc"
	"warmpath/l7/router"
)

// The names in the endpoint picker protocol of the Gateway API Inference Extension.
const (
	balancerNamespace = "envoy.lb"
	destinationKey    = "x-gateway-destination-endpoint"
	servedKey         = "x-gateway-destination-endpoint-served"
	subsetNamespace   = "envoy.lb.subset_hint"
	subsetKey         = "x-gateway-destination-endpoint-subset"
)

// readHints takes a request's objective, fairness id and model rewrite from its headers. llm-d's
// names for them come first, as they do in llm-d.
func (s *Server) readHints(header func(name string) string) router.Gateway {
	objective := cmp.Or(header("x-llm-d-inference-objective"), header("x-gateway-inference-objective"))
	priority := (*s.objectives.Load())[objective]
	if priority == "" && (objective == "low" || objective == "normal" || objective == "high") {
		priority = objective
	}
	return router.Gateway{
		Priority: priority,
		Tenant:   cmp.Or(header("x-llm-d-inference-fairness-id"), header("x-gateway-inference-fairness-id")),
		Model:    cmp.Or(header("x-llm-d-model-name-rewrite"), header("x-gateway-model-name-rewrite")),
	}
}

// readSubset returns nil if the message has no subset hint. What is no address matches no endpoint.
func readSubset(message *extproc.Request) []netip.AddrPort {
	values, found := message.Metadata(subsetNamespace, subsetKey)
	if !found {
		return nil
	}
	subset := []netip.AddrPort{}
	for _, value := range values {
		for text := range strings.SplitSeq(value, ",") {
			if address := parseAddress(text); address.IsValid() {
				subset = append(subset, address)
			}
		}
	}
	return subset
}

// parseAddress reads ip:port, or a bare ip as port 0.
func parseAddress(text string) netip.AddrPort {
	text = strings.TrimSpace(text)
	if address, err := netip.ParseAddrPort(text); err == nil {
		return address
	}
	ip, _ := netip.ParseAddr(strings.Trim(text, "[]"))
	return netip.AddrPortFrom(ip, 0)
}

// Explain is Router.Explain for a request that comes through the picker, with the hints in its header.
func (s *Server) Explain(ctx context.Context, path string, header http.Header, body []byte) (*router.Explanation, error) {
	return s.opts.Router.ExplainFor(ctx, new(s.readHints(header.Get)), path, header, body)
}

// HasHints reports whether a header has a field that only the picker acts on.
func (s *Server) HasHints(header http.Header) bool {
	hints := s.readHints(header.Get)
	return hints.Priority+hints.Tenant+hints.Model != ""
}
