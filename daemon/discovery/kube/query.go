// Package kube follows the ready pods of a label selector or an InferencePool.
//
// client-go supplies the credentials and the connection. Objects are decoded into the few fields that matter
// here, which keeps the typed clients, the informers and k8s.io/api out of the build.
package kube

import (
	"errors"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
)

// Query says which pods are engines: those of InferencePool, or else those of Selector on Port.
type Query struct {
	// Kubeconfig is a file whose current context is used. Without one, the pod's own service account is.
	Kubeconfig string
	// Namespace defaults to the context's, or to the pod's own.
	Namespace     string
	InferencePool string
	// Selector is written as for kubectl's -l.
	Selector string
	Port     int
}

// Validate reports the query's first mistake, without reading a file.
func (q Query) Validate() error {
	switch {
	case q.Namespace != "" && len(validation.IsDNS1123Label(q.Namespace)) > 0:
		return fmt.Errorf("namespace %q is not one namespace's name, in lower-case letters, digits and dashes", q.Namespace)
	case (q.InferencePool == "") == (strings.TrimSpace(q.Selector) == ""):
		return errors.New("set either inference_pool, or selector with port")
	case q.InferencePool != "" && len(validation.IsDNS1123Subdomain(q.InferencePool)) > 0:
		return fmt.Errorf("inference_pool %q is not an object's name; the namespace has a key of its own", q.InferencePool)
	case q.InferencePool != "" && q.Port != 0:
		return errors.New("an InferencePool carries its own ports; remove port")
	case q.InferencePool == "" && (q.Port < 1 || q.Port > 65535):
		return errors.New("a selector carries no port; set port to the engines' port, from 1 to 65535")
	}
	if _, err := labels.Parse(q.Selector); err != nil {
		return fmt.Errorf("selector %q is not a label selector such as app=vllm,tier!=test: %w", q.Selector, err)
	}
	return nil
}

// String tells queries apart, in status and in stored state.
func (q Query) String() string {
	name := q.InferencePool
	if name == "" {
		name = fmt.Sprint(q.Selector, ":", q.Port)
	}
	if q.Namespace != "" {
		name = q.Namespace + "/" + name
	}
	if q.Kubeconfig != "" {
		name += " by " + q.Kubeconfig
	}
	return name
}

// SelectorOf writes the selector that asks for all of these labels.
func SelectorOf(set map[string]string) (string, error) {
	selector, err := labels.ValidatedSelectorFromSet(set)
	if err != nil {
		return "", err
	}
	return selector.String(), nil
}
