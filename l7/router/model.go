package router

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"warmpath/guards/health"
	"warmpath/l7/openai"
	"warmpath/scheduler"
	"warmpath/scheduler/rules"
)

// A choice is the model that a request gets.
type choice struct {
	model *model
	// name is what the engine is told. It is empty if the request names no model and needs none.
	name string
	// owner, if set, holds the stored response that the request names, and so must serve it.
	owner *member
	// sides is set for an alias of several models, among which conversation chooses.
	sides        rules.Alias
	conversation uint64
	// side is the chosen one, as the alias spells it.
	side string
}

func (p *Plan) chooseModel(owner *member) (choice, *openai.Error) {
	v, c := p.view, choice{name: p.view.namedModel(&p.decoded), owner: owner}
	if g := p.request.Gateway; g != nil && g.Model != "" {
		c.name = g.Model
	}
	t := p.request.Access.tenant
	if c.name != "" && !t.mayAskFor(v, c.name) {
		return c, t.errNotServed(v, c.name)
	}
	alias := t.sidesOf(v, c.name, v.alias(c.name))
	if begun := &p.history.continues; begun.begun() {
		c.name = begun.model
	} else if len(alias) == 1 {
		c.name = alias[0].Model
	} else if len(alias) > 1 {
		c.sides, c.conversation = alias, p.conversation()
		c.side = p.chooseSide(&c)
		c.name = c.side
	}
	if c.name == "" {
		return v.assumeModel(p.Route, owner, t)
	}
	c.model = v.model(c.name)
	switch {
	case c.model == nil && !slices.ContainsFunc(v.members, func(m *member) bool { return m.Healthy }):
		return c, errNoEndpoint("%v", cmp.Or(v.usable(nil), scheduler.ErrNoEndpoint))
	case c.model == nil:
		return c, v.errUnknownModel(c.name, t)
	case c.model.ID == "":
		// The name must not go on pointing into the body.
		c.name = strings.Clone(cmp.Or(c.model.unlistedAdapter, c.name))
	default:
		c.name = c.model.ID
	}
	return c, nil
}

// alias returns what a name stands for, or nil.
func (v *view) alias(name string) rules.Alias { return v.Aliases[v.aliasName(name)] }

// aliasName returns the pattern that matches a name, or else the name. A pattern applies only to a name that
// is no alias, and that no engine lists.
func (v *view) aliasName(name string) string {
	if len(v.patterns) == 0 || name == "" || v.Aliases[name] != nil {
		return name
	}
	if m := v.model(name); m != nil && m.weights() != "" {
		return name
	}
	for _, pattern := range v.patterns {
		if strings.HasPrefix(name, strings.TrimSuffix(pattern, "*")) {
			return pattern
		}
	}
	return name
}

func isPattern(alias string) bool { return strings.HasSuffix(alias, "*") }

// chooseSide returns the alias's model for this attempt. It prefers one that has a Ready endpoint,
// or one whose trial this request can be, to one that has only a last resort.
func (p *Plan) chooseSide(c *choice) string {
	limits := []health.Status{health.Ready, health.Ejected}
	if p.mayTrial() {
		limits[0] = health.TrialDue
	}
	for _, worst := range limits {
		serves := func(name string) bool { return p.sideServes(c, name, worst) }
		if name := c.sides.Choose(c.conversation, serves); serves(name) {
			return name
		}
	}
	return c.sides[0].Model
}

// otherSideServes reports whether the request could go to another model of its alias.
func (p *Plan) otherSideServes(worst health.Status) bool {
	c := &p.choice
	return slices.ContainsFunc(c.sides, func(side rules.Side) bool { return side.Model != c.side && p.sideServes(c, side.Model, worst) })
}

// sideServes reports whether a model has an endpoint for this attempt whose status is no worse than given.
func (p *Plan) sideServes(c *choice, name string, worst health.Status) bool {
	m := p.view.model(name)
	return m != nil && slices.ContainsFunc(m.offers, func(o offer) bool {
		return o.status() <= worst && (c.owner == nil || c.owner == o.member) &&
			o.obstacles[p.Route.Index] == noObstacle && !p.history.failedAt(o.Target) && p.request.Gateway.excludes(o.member) == kept
	})
}

// assumeModel is for a request that names no model, as the engines' native routes needn't.
func (v *view) assumeModel(route *openai.Route, owner *member, t *tenant) (choice, *openai.Error) {
	c := choice{model: v.anyModel(), owner: owner}
	if owner != nil || !route.Is(openai.JSON|openai.Multipart|openai.Media) {
		return c, nil
	}
	serves := func(m *member) bool { return m.base != "" && m.obstacles[route.Index] == noObstacle && t.mayReach(m) }
	first := slices.IndexFunc(v.members, serves)
	if first < 0 {
		return c, nil
	}
	// An engine may serve its model under several names, of which the others need share only one.
	for _, listed := range v.members[first].Models {
		if listed.Parent == "" && t.mayBeGiven(listed.ID) && !slices.ContainsFunc(v.members, func(m *member) bool { return serves(m) && !m.lists(listed.ID) }) {
			c.name, c.model = listed.ID, v.model(listed.ID)
			return c, nil
		}
	}
	return c, openai.Errorf(http.StatusBadRequest, "model_required",
		"several models are served here, so the request must name one of: %s", available(t.cards(v))).About("model")
}
