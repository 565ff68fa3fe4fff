package kube

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

const (
	// activePortsAnnotation lets a pod serve only some of its InferencePool's target ports.
	activePortsAnnotation = "inference.networking.k8s.io/active-ports"
	// maxTargetPorts is the limit of InferencePool v1.
	maxTargetPorts = 8
)

func podsOf(selector string) resource {
	return resource{api: "api/v1", plural: "pods", filter: "labelSelector", selector: selector}
}

func poolNamed(name string) resource {
	return resource{
		api: "apis/inference.networking.k8s.io/v1", plural: "inferencepools", filter: "fieldSelector", selector: "metadata.name=" + name,
		whenAbsent: "the cluster doesn't serve InferencePool v1; install its definition, or use selector",
	}
}

// pod is what is kept of a Pod.
type pod struct {
	podName string
	// ip is zero unless the pod runs. One that has ended still shows its address, which another may have by then.
	ip                 netip.Addr
	ready, terminating bool
	// activePorts is the annotation's value, if narrowed is set.
	activePorts string
	narrowed    bool
}

func (p pod) name() string { return p.podName }

func (p *pod) UnmarshalJSON(data []byte) error {
	type condition struct{ Type, Status string }
	var whole struct {
		Metadata struct {
			Name              string
			DeletionTimestamp string
			Annotations       map[string]string
		}
		Status struct {
			Phase, PodIP string
			Conditions   []condition
		}
	}
	if err := json.Unmarshal(data, &whole); err != nil {
		return err
	}
	*p = pod{
		podName:     whole.Metadata.Name,
		ready:       slices.Contains(whole.Status.Conditions, condition{"Ready", "True"}),
		terminating: whole.Metadata.DeletionTimestamp != "",
	}
	p.activePorts, p.narrowed = whole.Metadata.Annotations[activePortsAnnotation]
	if phase := whole.Status.Phase; phase != "Succeeded" && phase != "Failed" {
		p.ip, _ = netip.ParseAddr(whole.Status.PodIP) // empty until the pod has a network
	}
	return nil
}

func (p pod) serves(port uint16) bool {
	for word := range strings.SplitSeq(p.activePorts, ",") {
		if strings.TrimSpace(word) == strconv.Itoa(int(port)) {
			return true
		}
	}
	return !p.narrowed
}

// pool is what is kept of an InferencePool.
type pool struct {
	poolName, selector string
	// ports ends with zeros.
	ports [maxTargetPorts]uint16
	// problem says why the pool can't be used.
	problem string
}

func (p pool) name() string { return p.poolName }

func (p *pool) UnmarshalJSON(data []byte) error {
	var whole struct {
		Metadata struct{ Name string }
		Spec     struct {
			Selector    struct{ MatchLabels map[string]string }
			TargetPorts []struct{ Number uint16 }
			AppProtocol string
		}
	}
	if err := json.Unmarshal(data, &whole); err != nil {
		return err
	}
	spec := whole.Spec
	selector, err := SelectorOf(spec.Selector.MatchLabels)
	*p = pool{poolName: whole.Metadata.Name, selector: selector}
	switch {
	case err != nil:
		p.problem = fmt.Sprint("has a malformed selector: ", err)
	case selector == "":
		p.problem = "has no selector.matchLabels"
	case len(spec.TargetPorts) == 0 || len(spec.TargetPorts) > maxTargetPorts:
		p.problem = fmt.Sprintf("has %d targetPorts, not 1 to %d", len(spec.TargetPorts), maxTargetPorts)
	case spec.AppProtocol != "" && spec.AppProtocol != "http":
		p.problem = fmt.Sprintf("has the appProtocol %.40q, but engines are probed over HTTP/1.1", spec.AppProtocol)
	default:
		for i, port := range spec.TargetPorts {
			p.ports[i] = port.Number
		}
	}
	return nil
}

// An Engine is one port of a pod that is ready or terminating.
type Engine struct {
	Address netip.AddrPort
	// Terminating is set from the request to delete the pod until it has ended.
	Terminating bool
}

// engines lists each address once, in order. Pods on a node's own network share one, and a ready one then counts.
func engines(pods map[string]pod, ports []uint16) []Engine {
	terminating := map[netip.AddrPort]bool{}
	for _, p := range pods {
		if !p.ip.IsValid() || !p.ready && !p.terminating {
			continue
		}
		for _, port := range ports {
			address := netip.AddrPortFrom(p.ip, port)
			if _, listed := terminating[address]; port != 0 && p.serves(port) && (!listed || !p.terminating) {
				terminating[address] = p.terminating
			}
		}
	}
	list := make([]Engine, 0, len(terminating))
	for address, ending := range terminating {
		list = append(list, Engine{address, ending})
	}
	slices.SortFunc(list, func(a, b Engine) int { return a.Address.Compare(b.Address) })
	return list
}
