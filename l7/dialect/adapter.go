package dialect

import "warmpath/l7/openai"

// AdapterNaming is how a request on some route selects a LoRA adapter.
type AdapterNaming uint8

// The namings.
const (
	// AdapterAsModel is the adapter's listed name in "model".
	AdapterAsModel AdapterNaming = iota
	// AdapterAfterBase is "base:adapter" in "model".
	AdapterAfterBase
	// AdapterAsPath is the adapter's listed name in "lora_path".
	AdapterAsPath
	// AdapterIgnored means that the base model answers, however the adapter is named.
	AdapterIgnored
)

// NamesAdapter returns the make's naming on a route.
func (d *Dialect) NamesAdapter(route *openai.Route) AdapterNaming {
	if d.adapterNaming == nil {
		return AdapterAsModel
	}
	return d.adapterNaming(route)
}

// AdapterEdits select an adapter in a body whose "model", if it has one, is the adapter's listed name.
func (d *Dialect) AdapterEdits(route *openai.Route, r *openai.Request, base, adapter string) []openai.Edit {
	switch naming := d.NamesAdapter(route); {
	case naming == AdapterAfterBase:
		return []openai.Edit{{Key: "model", Value: openai.Quote(base + ":" + adapter)}, {Key: "lora_path"}}
	case naming == AdapterAsPath && r.Adapter != adapter:
		return []openai.Edit{{Key: "lora_path", Value: openai.Quote(adapter)}}
	case naming == AdapterAsModel && r.Model == "":
		return []openai.Edit{{Key: "model", Value: openai.Quote(adapter)}}
	}
	return nil
}
