package tokenpool

import "warmpath/assets"

// Capabilities returns what Allows will say of each model once c is in force. It reads only manifests.
func (c Config) Capabilities() map[string]assets.Capabilities {
	entries, _ := resolve(c)
	declared := make(map[string]assets.Capabilities, len(entries))
	for name, e := range entries {
		declared[name] = assets.Capabilities{Chat: true, Tools: true, Thinking: true}
		if e.manifest != nil {
			declared[name] = e.manifest.Capabilities
		}
	}
	return declared
}
