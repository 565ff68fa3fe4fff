package assets

import (
	"encoding/json"

	"warmpath/assets/textfile"
)

// Format is a prompt format that vLLM renders in code, ignoring any chat template in the folder.
type Format string

// The formats, under vLLM's names for them.
const (
	DeepSeekV32 Format = "deepseek_v32"
	DeepSeekV4  Format = "deepseek_v4"
	Harmony     Format = "harmony" // of gpt-oss
)

// formatOf recognises a model by its config.json, as vLLM does. Most models have no Format.
func formatOf(config []byte) Format {
	var model struct {
		Architectures []string
		Type          string `json:"model_type"`
	}
	// A damaged config.json names no format, and doesn't make the tokenizer unusable.
	if json.Unmarshal(textfile.Decode(config), &model) != nil {
		return ""
	}
	if model.Type == "gpt_oss" {
		return Harmony
	}
	if len(model.Architectures) == 0 {
		return ""
	}
	switch model.Architectures[0] {
	case "DeepseekV32ForCausalLM":
		return DeepSeekV32
	case "DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration":
		return DeepSeekV4
	}
	return ""
}
