package assets

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"warmpath/assets/textfile"
)

const (
	tokenizerFile     = "tokenizer.json"
	configFile        = "tokenizer_config.json"
	specialTokensFile = "special_tokens_map.json"
	templateFile      = "chat_template.jinja"
	toolTemplateFile  = "additional_chat_templates/tool_use.jinja"
	// processorFile is where older multimodal models keep their template.
	processorFile = "chat_template.json"
	modelFile     = "config.json"
	// tiktokenFile is used only where there is no tokenizerFile.
	tiktokenFile = "tiktoken.model"
)

// usedFiles are the files of a model folder that bear on token ids.
var usedFiles = []string{tokenizerFile, configFile, specialTokensFile, templateFile, toolTemplateFile, processorFile, modelFile}

// AddedToken is a token that tokenizer_config.json adds to the vocabulary.
type AddedToken struct {
	Content    string `json:"content"`
	SingleWord bool   `json:"single_word"`
	LStrip     bool   `json:"lstrip"`
	RStrip     bool   `json:"rstrip"`
	Normalized bool   `json:"normalized"`
	Special    bool   `json:"special"`
}

// Parse reads the files of a Hugging Face model folder, given by name.
func Parse(files map[string][]byte) (*Asset, error) {
	asset := &Asset{
		Fingerprint:   fingerprint(files),
		Format:        formatOf(files[modelFile]),
		SpecialTokens: map[string]string{},
	}
	if err := asset.readTokenizer(files); err != nil {
		return nil, err
	}
	// Each file overrides those before it.
	for _, name := range []string{specialTokensFile, configFile, processorFile} {
		if content, ok := files[name]; ok {
			if err := asset.readConfig(textfile.Decode(content)); err != nil {
				return nil, fmt.Errorf("%s: %w", name, err)
			}
		}
	}
	// Templates are not decoded: the engine renders a byte order mark into the prompt, and the ids must match.
	if content, ok := files[templateFile]; ok {
		asset.Template, asset.ToolTemplate = string(content), ""
	}
	if content, ok := files[toolTemplateFile]; ok {
		asset.ToolTemplate = string(content)
	}
	for _, template := range []string{asset.Template, asset.ToolTemplate} {
		if template == "" {
			continue
		}
		if err := checkTemplate(template); err != nil {
			return nil, fmt.Errorf("chat template: %w", err)
		}
	}
	return asset, nil
}

func (a *Asset) readTokenizer(files map[string][]byte) (err error) {
	a.IsKimi = isKimi(files[configFile])
	if model, ok := files[tiktokenFile]; ok {
		a.TokenizerJSON, err = convertTiktoken(model, files[configFile])
		return err
	}
	a.TokenizerJSON = textfile.Decode(files[tokenizerFile])
	var tokenizer struct{ Model *tokenizerModel }
	if err := json.Unmarshal(a.TokenizerJSON, &tokenizer); err != nil {
		return fmt.Errorf("%s: %w", tokenizerFile, err)
	}
	if tokenizer.Model == nil {
		return fmt.Errorf("%s has no model", tokenizerFile)
	}
	a.PreTokenizer = rebuiltPreTokenizer(files, *tokenizer.Model)
	return nil
}

type tokenizerModel struct {
	ByteFallback bool `json:"byte_fallback"`
}

// rebuiltPreTokenizer follows transformers 5, which ignores the pipeline in tokenizer.json for
// some tokenizer classes. Whether it does depends on the kind of model, so only the kinds for
// which that is certain are handled here. The probes catch the rest.
func rebuiltPreTokenizer(files map[string][]byte, model tokenizerModel) json.RawMessage {
	var config struct {
		Class          string `json:"tokenizer_class"`
		ModelType      string `json:"model_type"`
		Legacy         bool   `json:"legacy"`
		AddPrefixSpace *bool  `json:"add_prefix_space"`
	}
	for _, name := range []string{modelFile, configFile} {
		if content, ok := files[name]; ok && json.Unmarshal(textfile.Decode(content), &config) != nil {
			return nil
		}
	}
	if !slices.Contains([]string{"", "llama", "gpt2"}, config.ModelType) {
		return nil
	}
	switch class := strings.TrimSuffix(config.Class, "Fast"); {
	case class == "GPT2Tokenizer":
		const byteLevel = `{"type":"ByteLevel","add_prefix_space":%t,"trim_offsets":true,"use_regex":true}`
		return fmt.Appendf(nil, byteLevel, config.AddPrefixSpace != nil && *config.AddPrefixSpace)
	case class == "LlamaTokenizer" && model.ByteFallback:
		scheme := "first"
		if config.AddPrefixSpace != nil && !*config.AddPrefixSpace {
			scheme = "never"
		} else if config.Legacy {
			scheme = "always"
		}
		return fmt.Appendf(nil, `{"type":"Metaspace","replacement":"▁","prepend_scheme":%q,"split":false}`, scheme)
	}
	return nil
}

func (a *Asset) readConfig(content []byte) error {
	var config map[string]json.RawMessage
	if err := json.Unmarshal(content, &config); err != nil {
		return err
	}
	for key, value := range config {
		var token AddedToken
		if strings.HasSuffix(key, "_token") && (json.Unmarshal(value, &token.Content) == nil || json.Unmarshal(value, &token) == nil) && token.Content != "" {
			a.SpecialTokens[key] = token.Content
		}
	}
	if value, ok := config["added_tokens_decoder"]; ok {
		var byID map[uint32]AddedToken
		if err := json.Unmarshal(value, &byID); err != nil {
			return fmt.Errorf("added_tokens_decoder: %w", err)
		}
		for _, id := range slices.Sorted(maps.Keys(byID)) {
			a.AddedTokens = append(a.AddedTokens, byID[id])
		}
	}
	value, ok := config["chat_template"]
	if !ok || json.Unmarshal(value, &a.Template) == nil {
		return nil
	}
	var named []struct{ Name, Template string }
	if json.Unmarshal(value, &named) != nil {
		return errors.New("chat_template is neither a string nor a list of named templates")
	}
	for _, each := range named {
		switch each.Name {
		case "default":
			a.Template = each.Template
		case "tool_use":
			a.ToolTemplate = each.Template
		}
	}
	return nil
}

func checkTemplate(template string) error {
	switch {
	case template == "":
		return errors.New("is empty")
	case len(template) > maxTemplateBytes:
		return fmt.Errorf("has %d bytes, over the limit of %d", len(template), maxTemplateBytes)
	case !utf8.ValidString(template):
		return errors.New("is not UTF-8")
	}
	return nil
}
