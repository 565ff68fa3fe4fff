package tokenpool

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/assets"
)

// The defaults of Options and Config.
const (
	DefaultBudget     = 50 * time.Millisecond
	DefaultQueueBytes = 64 << 20

	defaultCacheBytes  = 64 << 20
	defaultNice        = 10
	defaultRemoteCalls = 16
	defaultRetry       = 2 * time.Second
)

// Options are fixed for the life of a pool. Zero values mean defaults.
type Options struct {
	Logger  *slog.Logger
	Metrics *metrics.Set
	// CPUs are those that the worker threads may run on. Empty means any.
	CPUs []int
	// Threads is the number of workers: by default one for each of CPUs, or else one for every
	// four CPUs of the process, from 1 to 4.
	Threads int
	// Nice is how far below the process the workers' priority lies, from 1 to 19.
	Nice int
	// CacheBytes bounds the cache of encoded slices, which all models share.
	CacheBytes int
	// RemoteCalls bounds the concurrent calls to engines' /tokenize.
	RemoteCalls int
	// RetryInterval is how often a tokenizer that failed to load is looked at again, and how often
	// the library checks a few of the fast encoder's slices.
	RetryInterval time.Duration
}

// Config is what a reload can change.
type Config struct {
	// Budget is how long a request waits for its ids.
	Budget time.Duration
	// QueueBytes bounds the requests that wait or are being finished in idle time.
	QueueBytes int
	// LibraryOnly does without the fast encoder.
	LibraryOnly bool
	// Roots hold assets. A sealed one serves the models that its manifest lists.
	Roots []string
	// Models take precedence over what the roots offer.
	Models []Model
}

// Model says where a model's tokenizer is, and how its engines were started.
type Model struct {
	Name string
	// Path is a model folder. Asset is instead the id of an asset in a root. With neither, the
	// asset whose manifest lists Name is used.
	Path  string
	Asset string
	// Revision and Fingerprint, if set, must be the asset's, or it isn't used.
	Revision    string
	Fingerprint string
	// ChatTemplate is a file that replaces the asset's template, as vLLM's --chat-template does.
	ChatTemplate string
	// ContentFormat is vLLM's --chat-template-content-format: auto, string or openai.
	ContentFormat string
	// TemplateKwargs are vLLM's --default-chat-template-kwargs.
	TemplateKwargs map[string]any
	// Required makes requests fail, and the pool unready, while the tokenizer isn't usable.
	Required bool
}

func (m Model) pin() assets.Pin { return assets.Pin{Revision: m.Revision, Fingerprint: m.Fingerprint} }

// Validate reports every mistake that can be seen without reading a file.
func (c Config) Validate() error {
	var errs []error
	if c.Budget < 0 {
		errs = append(errs, fmt.Errorf("the tokenizer budget %s is negative", c.Budget))
	}
	if c.QueueBytes < 0 {
		errs = append(errs, fmt.Errorf("the tokenizer queue size %d is negative", c.QueueBytes))
	}
	if slices.Contains(c.Roots, "") {
		errs = append(errs, errors.New("an asset root is empty"))
	}
	seen := map[string]bool{}
	for _, model := range c.Models {
		err := model.validate(len(c.Roots) > 0)
		if seen[model.Name] {
			err = errors.New("is given twice")
		}
		seen[model.Name] = true
		if err != nil {
			errs = append(errs, fmt.Errorf("the tokenizer of model %q: %w", model.Name, err))
		}
	}
	return errors.Join(errs...)
}

func (m Model) validate(hasRoots bool) error {
	switch {
	case m.Name == "":
		return errors.New("the model has no name")
	case m.Path != "" && m.Asset != "":
		return errors.New("give a path or an asset id, not both")
	case m.Path == "" && !hasRoots:
		return errors.New("it has no path, and there is no asset root to look in")
	case !slices.Contains([]string{"", "auto", "string", "openai"}, m.ContentFormat):
		return fmt.Errorf("the content format %q is not auto, string or openai", m.ContentFormat)
	}
	if _, err := json.Marshal(m.TemplateKwargs); err != nil {
		return fmt.Errorf("template arguments: %w", err)
	}
	return m.pin().Validate()
}

func (c Config) withDefaults() Config {
	c.Budget = cmp.Or(c.Budget, DefaultBudget)
	c.QueueBytes = cmp.Or(c.QueueBytes, DefaultQueueBytes)
	return c
}
