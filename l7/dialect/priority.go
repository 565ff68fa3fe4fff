package dialect

import (
	"math"
	"strconv"

	"warmpath/guards/admission"
	"warmpath/l7/openai"
)

// PriorityHeader orders vLLM's queue, lowest first, and overrides the body's "priority". Unlike that field,
// which vLLM may refuse under its default policy, it is safe to send whatever the policy and the version.
const PriorityHeader = "X-Vllm-Priority"

// HeaderPriority is PriorityHeader's value for a request of a class. The client's own header or field
// stands only if it is less urgent.
func HeaderPriority(class admission.Priority, header []byte, r *openai.Request) int64 {
	ours := int64(admission.Normal - class)
	asked, err := strconv.ParseInt(string(header), 10, 64)
	if err != nil {
		var ok bool
		if asked, ok = r.Priority(); !ok {
			return ours
		}
	}
	return min(max(asked, ours), math.MaxInt32)
}

// PriorityEdits keep a body's "priority" from outranking the request's class, and put the class there if
// the engine's flags say how it is read.
func (d *Dialect) PriorityEdits(flags *Flags, class admission.Priority, route *openai.Route, r *openai.Request) []openai.Edit {
	asked, valid := r.Priority()
	if flags.PriorityOrder == 0 || d.priorityRoute == nil || !d.priorityRoute(route) {
		if !r.HasPriority() || d.ReadsPriorityHeader && valid && asked >= int64(admission.Normal-class) {
			return nil
		}
		return []openai.Edit{{Key: "priority"}}
	}

	// Without a default, a request that has no priority comes last, and Responses assumes 0.
	ours := flags.PriorityOrder * int64(class-admission.Low)
	switch {
	case flags.HasDefaultPriority:
		ours = flags.DefaultPriority + flags.PriorityOrder*int64(class-admission.Normal)
	case class == admission.Low && r.HasPriority():
		return []openai.Edit{{Key: "priority"}}
	case class == admission.Low:
		return nil
	}
	if valid && (asked == ours || asked < ours == (flags.PriorityOrder > 0)) {
		return nil
	}
	return []openai.Edit{{Key: "priority", Value: strconv.AppendInt(nil, ours, 10)}}
}
