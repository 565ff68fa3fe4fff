//go:build real

package kubernetes

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"warmpath/benchmarks/engine"
	"warmpath/daemon/daemontest"
	"warmpath/daemon/discovery/kubetest"
)

func TestMain(m *testing.M) { daemontest.Main(m) }

func TestRealKubernetesRunsTheManifests(t *testing.T) {
	c := kubetest.Start(t)
	c.Kubectl("", "create", "--validate=false", "--filename", kubetest.Definition(t, "httproutes"))
	c.Kubectl("", "wait", "--for=condition=Established", "--timeout=2m", "crd/httproutes.gateway.networking.k8s.io")
	c.Kubectl("", "label", "namespace", kubetest.Namespace, "pod-security.kubernetes.io/warn=restricted")
	c.Kubectl("", "create", "secret", "generic", "warmpath-admin", "--from-literal", "token="+adminToken)
	c.Kubectl("", "apply", "--validate=strict", "--warnings-as-errors", "--filename", ".")

	ip := ownIP()
	e := engine.StartFor(t, engine.Options{Listen: ip + ":8000"})
	c.PutPod(kubetest.Pod{Name: "vllm", IP: ip, Labels: kubetest.Labels{"app": "vllm"}})

	pods := []string{"list /pods []", "watch /pods []"}
	t.Run("proxy", func(t *testing.T) {
		c := c.For(t)
		wantGrants(t, c, "warmpath", pods)
		p := runDeployment(t, c, "warmpath")
		p.awaitEndpoint(e.URL)
		chat := strings.NewReader(daemontest.Chat{Turns: []string{"Hello"}, MaxTokens: 4}.JSON())
		answer := daemontest.Read(p.client.Post("http://"+p.service()+daemontest.ChatPath, "application/json", chat)) //nolint:bodyclose // Read closes it
		if answer.Status != http.StatusOK || answer.Endpoint() != e.URL {
			t.Errorf("the Service answered %+v", answer)
		}
	})
	t.Run("picker", func(t *testing.T) {
		c := c.For(t)
		const pool = " inference.networking.k8s.io/inferencepools [vllm]"
		wantGrants(t, c, "warmpath-picker", append([]string{"list" + pool, "watch" + pool}, pods...))
		p := runDeployment(t, c, "warmpath-picker")
		p.awaitEndpoint(e.URL)
		// The route leads to the pool, and the pool to the port that speaks ext_proc.
		backend := c.Kubectl("", "get", "httproute", "vllm", "--output", "jsonpath={.spec.rules[0].backendRefs[0].name}")
		picker := c.Kubectl("", "get", "inferencepool", backend, "--output", "jsonpath={.spec.endpointPickerRef.name}:{.spec.endpointPickerRef.port.number}")
		if want := c.Kubectl("", "get", "service", p.name, "--output", "jsonpath={.metadata.name}:{.spec.ports[0].port}"); picker != want {
			t.Errorf("the pool's picker is %s, and the Service %s", picker, want)
		}
		p.wantExtProc(p.service())
	})
}

// wantGrants checks all that the API server lets a service account do beyond what any account may, here and elsewhere.
func wantGrants(t *testing.T, c *kubetest.Cluster, account string, want []string) {
	t.Helper()
	slices.Sort(want)
	for namespace, want := range map[string][]string{kubetest.Namespace: want, "kube-system": nil} {
		anyone := grants(t, c, "unbound", namespace)
		own := slices.DeleteFunc(grants(t, c, account, namespace), func(grant string) bool { return slices.Contains(anyone, grant) })
		if !slices.Equal(own, want) {
			t.Errorf("in %s, %s may %q, not %q", namespace, account, own, want)
		}
	}
}

func grants(t *testing.T, c *kubetest.Cluster, account, namespace string) (all []string) {
	var review struct {
		Status struct {
			ResourceRules    []struct{ Verbs, APIGroups, Resources, ResourceNames []string }
			NonResourceRules []struct{ Verbs, NonResourceURLs []string }
			Incomplete       bool
		}
	}
	answer := c.Kubectl(fmt.Sprintf(`{"apiVersion":"authorization.k8s.io/v1","kind":"SelfSubjectRulesReview","spec":{"namespace":%q}}`, namespace),
		"create", "--raw", "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", "--filename", "-",
		"--as", "system:serviceaccount:"+kubetest.Namespace+":"+account)
	if err := json.Unmarshal([]byte(answer), &review); err != nil || review.Status.Incomplete {
		t.Fatalf("%v: %s", err, answer)
	}
	for _, rule := range review.Status.ResourceRules {
		for _, verb := range rule.Verbs {
			all = append(all, fmt.Sprintf("%s %s/%s %v", verb, strings.Join(rule.APIGroups, ","), strings.Join(rule.Resources, ","), rule.ResourceNames))
		}
	}
	for _, rule := range review.Status.NonResourceRules {
		all = append(all, fmt.Sprint(rule.Verbs, rule.NonResourceURLs))
	}
	slices.Sort(all)
	return all
}
