package router

import (
	"cmp"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/bytedance/sonic"

	"warmpath/l7/openai"
	"warmpath/scheduler/rules"
)

// maxNamedModels bounds the names in an error message.
const maxNamedModels = 50

// card is one entry of /v1/models. It leaves out the engines' "root", which is a path on their disk.
type card struct {
	ID            string  `json:"id"`
	Object        string  `json:"object"`
	Created       int64   `json:"created"`
	OwnedBy       string  `json:"owned_by"`
	Parent        *string `json:"parent"`
	ContextTokens int     `json:"max_model_len,omitempty"`
}

// listCards lists the models that a healthy endpoint serves, and their aliases, by name.
func (v *view) listCards() []card {
	cards := map[string]card{}
	for _, m := range v.members {
		if !m.Healthy {
			continue
		}
		for name, listed := range m.listed {
			c, known := cards[name]
			if !known {
				c = card{ID: name, Object: "model", Created: listed.Created, OwnedBy: cmp.Or(string(m.Make), "warmpath")}
				if listed.Parent != "" {
					c.Parent = new(listed.Parent)
				}
			}
			c.ContextTokens = max(c.ContextTokens, listed.ContextTokens)
			cards[name] = c
		}
	}
	served := slices.Collect(maps.Values(cards))
	for name, alias := range v.Aliases {
		// A fallback describes a name only while nothing else does.
		own := slices.DeleteFunc(slices.Clone(alias), func(side rules.Side) bool { return side.FallbackFor != "" })
		for _, sides := range []rules.Alias{alias, own} {
			if c, ok := aliasCard(name, sides, served); ok && !isPattern(name) {
				cards[name] = c
			}
		}
	}
	for name, policy := range v.Models {
		if _, listed := cards[name]; !listed && policy.WaitForEngine > 0 {
			cards[name] = card{ID: name, Object: "model", OwnedBy: "warmpath"}
		}
	}
	sorted := slices.AppendSeq([]card{}, maps.Values(cards))
	slices.SortFunc(sorted, func(a, b card) int { return cmp.Compare(a.ID, b.ID) })
	return sorted
}

// aliasCard has the shortest context behind the alias, which is all that a client can count on.
func aliasCard(name string, alias rules.Alias, served []card) (shortest card, ok bool) {
	for _, c := range served {
		behind := slices.ContainsFunc(alias, func(side rules.Side) bool { return side.Model == c.ID })
		if behind && (!ok || c.ContextTokens < shortest.ContextTokens) {
			shortest, ok = c, true
		}
	}
	shortest.ID = name
	return shortest, ok
}

// listModels is the body of /v1/models, or of /v1/models/{id}.
func (a *Access) listModels() ([]byte, *openai.Error) {
	v, id, t := a.view, a.id, a.tenant
	cards := t.cards(v)
	var answer any = struct {
		Object string `json:"object"`
		Data   []card `json:"data"`
	}{"list", cards}
	if id != nil {
		name, _ := url.PathUnescape(string(id))
		if !t.mayAskFor(v, name) {
			return nil, t.errNotServed(v, name)
		}
		listed := name
		if m := v.model(name); m != nil && m.ID != "" && v.Aliases[name] == nil {
			listed = m.ID
		}
		if i := slices.IndexFunc(cards, func(c card) bool { return c.ID == listed }); i >= 0 {
			answer = cards[i]
		} else if c, ok := aliasCard(name, t.sidesOf(v, name, v.alias(name)), v.cards()); ok {
			answer = c
		} else {
			return nil, v.errUnknownModel(name, t)
		}
	}
	body, err := sonic.ConfigStd.Marshal(answer)
	if err != nil {
		return nil, openai.Errorf(http.StatusInternalServerError, "internal_error", "can't list the models: %v", err)
	}
	return body, nil
}

// errUnknownModel is a 404, which SDKs don't retry, only if every endpoint has told its models.
func (v *view) errUnknownModel(name string, t *tenant) *openai.Error {
	if v.expects(name) {
		return errNoEndpoint("the model %.200q has no engine at the moment", name)
	}
	if n := v.unreached(); n > 0 {
		return errNoEndpoint("no endpoint is known to serve the model %.200q, but %d are down or not yet reached; available: %s", name, n, available(t.cards(v)))
	}
	return t.errNotServed(v, name)
}

func available(cards []card) string {
	var names []string
	for _, c := range cards {
		if len(names) == maxNamedModels {
			names = append(names, "and more at /v1/models")
			break
		}
		names = append(names, c.ID)
	}
	return cmp.Or(strings.Join(names, ", "), "none")
}
