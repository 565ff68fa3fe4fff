package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"strings"
	"unicode"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/assets"
	"warmpath/tokenpool"
)

const maxTokenizerThreads = 256

// TokenPoolOptions is the part of the tokenizers' settings that is fixed at the start.
func (c *Config) TokenPoolOptions(logger *slog.Logger, set *metrics.Set) tokenpool.Options {
	t := c.Tokenizer
	return tokenpool.Options{
		Logger: logger, Metrics: set,
		CPUs: t.CPUs, Threads: t.Threads, Nice: t.Nice, CacheBytes: t.CacheBytes, RemoteCalls: t.RemoteCalls,
	}
}

// TokenPoolConfig is the part that a reload can change.
func (c *Config) TokenPoolConfig() tokenpool.Config {
	pool := tokenpool.Config{Budget: c.Tokenizer.Budget, QueueBytes: c.Tokenizer.QueueBytes}
	pool.LibraryOnly = c.Tokenizer.Accelerate != nil && !*c.Tokenizer.Accelerate
	for _, root := range c.Tokenizer.AssetRoots {
		pool.Roots = append(pool.Roots, string(root))
	}
	for _, name := range slices.Sorted(maps.Keys(c.Models)) {
		m := c.Models[name]
		if m.onlyRoutes() {
			continue
		}
		pool.Models = append(pool.Models, tokenpool.Model{
			Name: name, Path: string(m.Tokenizer), Asset: m.Asset, Revision: m.Revision, Fingerprint: m.Fingerprint,
			ChatTemplate: string(m.ChatTemplate), ContentFormat: m.ContentFormat, TemplateKwargs: m.ChatTemplateKwargs, Required: m.Required,
		})
	}
	return pool
}

// onlyRoutes reports whether the entry says what to do without an engine, and nothing of a tokenizer.
func (m Model) onlyRoutes() bool {
	routes := len(m.Fallback) > 0 || m.WaitForEngine > 0
	m.Fallback, m.WaitForEngine = nil, 0
	return routes && reflect.ValueOf(m).IsZero()
}

func (c *Config) checkFallback(name string) error {
	for _, model := range c.Models[name].Fallback {
		switch sides, isAlias := c.Aliases[model]; {
		case model == name:
			return errors.New("names the model itself")
		case isAlias && !hasKey(sides, model):
			return fmt.Errorf("%q is an alias; name the models that engines serve", model)
		case model == "" || strings.ContainsFunc(model, unicode.IsControl):
			return fmt.Errorf("%q is not the name of a model", model)
		}
	}
	return nil
}

// models doesn't open the tokenizers: one that is missing or broken must not keep the daemon from serving.
func (v *validator) models(c *Config) {
	before := len(v.problems)
	v.atMost("tokenizer.nice", c.Tokenizer.Nice, 19)
	v.atMost("tokenizer.threads", c.Tokenizer.Threads, maxTokenizerThreads)
	for _, name := range slices.Sorted(maps.Keys(c.Models)) {
		m, key := c.Models[name], "models."+name
		v.check(key+".fallback", c.checkFallback(name))
		switch {
		case m.onlyRoutes():
		case m.Tokenizer != "" && m.Asset != "":
			v.addf(key, "set either tokenizer (a folder) or asset (an id under tokenizer.asset_roots)")
		case m.Tokenizer == "" && len(c.Tokenizer.AssetRoots) == 0:
			v.addf(key, "has no tokenizer; set tokenizer to the model's folder, or set tokenizer.asset_roots")
		}
		if m.ContentFormat != "" {
			v.check(key+".content_format", oneOf(m.ContentFormat, "auto", "string", "openai"))
		}
		v.check(key+".fingerprint", assets.Pin{Fingerprint: m.Fingerprint}.Validate())
		if _, err := json.Marshal(m.ChatTemplateKwargs); err != nil {
			v.addf(key+".chat_template_kwargs", "must be plain JSON values, with text for keys: %v", err)
		}
	}
	if pool := c.TokenPoolConfig(); len(v.problems) == before && v.check("tokenizer", pool.Validate()) && len(c.Rules) > 0 {
		declared := pool.Capabilities()
		for i, rule := range c.Rules {
			v.check(index("rules", i)+".tools", rule.needs(rule.Tools, "tools", declared, func(c assets.Capabilities) bool { return c.Tools }))
			v.check(index("rules", i)+".thinking", rule.needs(rule.Thinking, "thinking", declared, func(c assets.Capabilities) bool { return c.Thinking }))
		}
	}
}

// needs refuses a rule that routes requests which a manifest would have turned away before it.
// That is so if any model that the rule names lacks the capability or, if it names none, all do.
func (r *Rule) needs(wanted *bool, capability string, declared map[string]assets.Capabilities, has func(assets.Capabilities) bool) error {
	if wanted == nil || !*wanted || r.Reject != "" {
		return nil
	}
	var lacking []string
	for _, model := range slices.Sorted(maps.Keys(declared)) {
		if !has(declared[model]) && (len(r.Models) == 0 || slices.Contains(r.Models, model)) {
			lacking = append(lacking, model)
		}
	}
	if len(lacking) == 0 || len(r.Models) == 0 && len(lacking) < len(declared) {
		return nil
	}
	return fmt.Errorf("the asset of %s doesn't allow %s, so this can never match; seal it with that capability, or change the rule's models",
		strings.Join(lacking, ", "), capability)
}
