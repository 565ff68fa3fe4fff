package config

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"warmpath/l7/openai"
)

func (v *validator) routing(c *Config) {
	for _, name := range slices.Sorted(maps.Keys(c.Aliases)) {
		v.check("aliases."+name, c.checkAlias(name))
	}
	pools := c.poolNames()
	// An endpoint that is discovered later can bring a pool of any name.
	open := len(c.Discovery.Files) > 0 || c.Discovery.Etcd != nil
	for i := range c.Rules {
		rule, key := &c.Rules[i], index("rules", i)
		if rule.Name == "" {
			rule.Name = key
		}
		v.check(key, rule.check())
		if rule.Pool != "" && !open {
			if err := oneOf(rule.Pool, pools...); err != nil {
				v.addf(key+".pool", "%v (a pool whose endpoints come later must be listed under pools)", err)
			}
		}
		for _, name := range slices.Sorted(maps.Keys(rule.Headers)) {
			v.check(key+".headers", checkHeader(name))
		}
		for _, model := range rule.Models {
			if sides, isAlias := c.Aliases[model]; isAlias && !hasKey(sides, model) {
				v.addf(key+".models", "%q is an alias, and rules see the model behind it; write %s", model, strings.Join(slices.Sorted(maps.Keys(sides)), ", "))
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.Pools)) {
		v.check("pools."+name, CheckPlace(name, ""))
	}
	for i, text := range c.ExtraRoutes {
		_, _, err := parseExtraRoute(text)
		v.check(index("extra_routes", i), err)
	}
}

func hasKey[V any](m map[string]V, key string) bool {
	_, ok := m[key]
	return ok
}

func (c *Config) checkAlias(name string) error {
	total := 0.0
	for _, model := range slices.Sorted(maps.Keys(c.Aliases[name])) {
		if other, isAlias := c.Aliases[model]; isAlias && !hasKey(other, model) {
			return fmt.Errorf("%q is itself an alias; name the models that engines serve", model)
		}
		total += c.Aliases[name][model]
	}
	if total == 0 || hasKey(c.Aliases[name], "") {
		return errors.New("names no model with a weight above 0; write a model, or {MODEL: WEIGHT, MODEL: WEIGHT}")
	}
	return nil
}

// poolNames lists the pools that the file declares or puts endpoints in.
func (c *Config) poolNames() []string {
	names := append(slices.Collect(maps.Keys(c.Pools)), defaultPool)
	names = append(names, c.EndpointDefaults.Pool...)
	for _, e := range c.Endpoints {
		names = append(names, e.Pool...)
	}
	for _, dns := range c.Discovery.DNS {
		if dns.Pool != "" {
			names = append(names, dns.Pool)
		}
	}
	for _, pods := range c.Discovery.Kubernetes {
		if pods.Pool != "" {
			names = append(names, pods.Pool)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (r *Rule) check() error {
	switch {
	case (r.Pool == "") == (r.Reject == ""):
		return errors.New("set either pool, or reject with a message for the client")
	case r.MaxTokens != 0 && r.MinTokens > r.MaxTokens:
		return errors.New("min_tokens is above max_tokens, so nothing can match")
	}
	if _, err := parseBool(r.Reject); err == nil {
		return errors.New(`reject takes the message for the client, as in reject: "this prompt is too long"`)
	}
	return nil
}

func parseExtraRoute(text string) (method, path string, err error) {
	words := strings.Fields(text)
	if len(words) != 2 {
		return "", "", fmt.Errorf("%q is not a method and a path, such as GET /tokenizer_info", text)
	}
	method, path = strings.ToUpper(words[0]), words[1]
	if err := oneOf(method, http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete); err != nil {
		return "", "", err
	}
	if err := checkPath(path); err != nil || !strings.ContainsAny(path, "{}") {
		return method, path, err
	}
	parts := pathWithID.FindStringSubmatch(path)
	switch {
	case parts == nil:
		return "", "", fmt.Errorf("%q may have one {id}, as a whole segment, such as /v1/jobs/{id}/result", path)
	case parts[1] == "/" || parts[1] == "/v1/":
		return "", "", fmt.Errorf("%q would open the engines' control routes; put a name before its {id}", path)
	}
	return method, parts[1] + openai.IDSegment + parts[2], nil
}

var pathWithID = regexp.MustCompile(`^([^{}]*/)\{\w+\}((?:/[^{}]*)?)$`)
