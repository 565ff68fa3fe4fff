package router

import (
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/VictoriaMetrics/metrics"

	"warmpath/guards/health"
	"warmpath/l7/label"
)

// A modelLoad measures the requests of one base model, or of one that the settings name.
type modelLoad struct {
	// Plans write these.
	queued, waitingForEngine atomic.Int64

	label            string
	set              *metrics.Set
	ttft, interToken *metrics.PrometheusHistogram
	fallbacks        *metrics.Counter
}

func newModelLoad(model string) *modelLoad {
	l := &modelLoad{label: "{" + label.Pair("model", model) + "}", set: metrics.NewSet()}
	// The library would refuse some names that engines give, so write adds the label.
	l.ttft = l.set.NewPrometheusHistogramExt(`warmpath_model_ttft_seconds{model=""}`,
		[]float64{0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300})
	l.interToken = l.set.NewPrometheusHistogramExt(`warmpath_model_inter_token_seconds{model=""}`,
		[]float64{0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1})
	l.fallbacks = l.set.NewCounter(`warmpath_model_fallbacks_total{model=""}`)
	return l
}

// modelLoads maps a model's name to its *modelLoad. Names come from the fleet and the settings, never from a client.
type modelLoads struct{ byName sync.Map }

func (m *modelLoads) of(model string) *modelLoad {
	load, ok := m.byName.Load(model)
	if !ok {
		load, _ = m.byName.LoadOrStore(model, newModelLoad(model))
	}
	return load.(*modelLoad)
}

// baseModels maps each base model, and each model that the settings expect, to the members that have listed it.
func (v *view) baseModels() map[string][]*member {
	models := map[string][]*member{}
	for name := range v.Models {
		if v.expects(name) {
			models[name] = nil
		}
	}
	for _, m := range v.members {
		for _, listed := range m.Models {
			if listed.Parent == "" {
				models[listed.ID] = append(models[listed.ID], m)
			}
		}
	}
	return models
}

// forgetModels drops the measurements of the models that a view no longer has.
func (m *modelLoads) forgetModels(current map[string][]*member) {
	m.byName.Range(func(name, _ any) bool {
		if _, ok := current[name.(string)]; !ok {
			m.byName.Delete(name)
		}
		return true
	})
}

// WriteMetrics writes the series of each model.
func (r *Router) WriteMetrics(w io.Writer) {
	v := r.view.Load()
	models := v.baseModels()
	r.loads.forgetModels(models)
	for _, name := range slices.Sorted(maps.Keys(models)) {
		r.loads.of(name).write(w, models[name], v.Models[name].WaitForEngine > 0)
	}
}

func (l *modelLoad) write(w io.Writer, members []*member, waitsForEngine bool) {
	var ready, open int
	var busy float64
	for _, m := range members {
		if m.status() == health.Ready {
			share, requests := m.Target.Saturation()
			ready, open, busy = ready+1, open+requests, busy+share
		}
	}
	gauge := func(name string, value float64) { metrics.WriteGaugeFloat64(w, "warmpath_model_"+name+l.label, value) }
	queued, waiting := float64(l.queued.Load()), float64(l.waitingForEngine.Load())
	gauge("endpoints", float64(ready))
	gauge("queue_requests", queued)
	gauge("saturation", busy/float64(max(ready, 1))+(queued+waiting)/float64(max(open, 1)))
	if waitsForEngine {
		gauge("waiting_for_engine", waiting)
	}
	var series strings.Builder
	l.set.WritePrometheus(&series)
	_, _ = io.WriteString(w, strings.ReplaceAll(series.String(), `{model=""`, strings.TrimSuffix(l.label, "}")))
}
