package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"warmpath/assets/textfile"
	"warmpath/l7/openai"
	"warmpath/tokenpool"
)

// maxRequestMiB bounds the request body that tokenize and explain read.
const maxRequestMiB = 64

func runTokenize(_ context.Context, e *env, args []string) error {
	flags := newFlags("tokenize --tokenizer DIR [FLAGS] < BODY")
	model := tokenpool.Model{Name: "tokenize"}
	flags.StringVar(&model.Path, "tokenizer", "", "the Hugging Face model folder `DIR`")
	flags.StringVar(&model.ChatTemplate, "chat-template", "", "`FILE` that replaces the folder's chat template")
	flags.StringVar(&model.ContentFormat, "content-format", "auto", "`FORMAT` of messages' content for the template: auto, string or openai")
	flags.Func("chat-template-kwargs", "the engine's default template arguments, as a `JSON` object", func(text string) error {
		decoder := json.NewDecoder(strings.NewReader(text))
		decoder.UseNumber()
		return decoder.Decode(&model.TemplateKwargs)
	})
	api := flags.String("api", "", "the `API` of the body: chat, completions, messages or responses (default: by its fields)")
	render := flags.Bool("render", false, "print the prompt instead of its ids")
	if _, err := e.parse(flags, args, 0); err != nil {
		return err
	}
	if model.Path == "" {
		return usagef("give the model's folder with --tokenizer DIR")
	}
	if _, known := tokenKinds[*api]; !known && *api != "" {
		return usagef("--api is %q: give chat, completions, messages or responses", *api)
	}
	if err := (tokenpool.Config{Models: []tokenpool.Model{model}}).Validate(); err != nil {
		return usagef("%v", err)
	}
	encoder, err := tokenpool.OpenEncoder(model)
	if err != nil {
		return fmt.Errorf("load %s: %w", model.Path, err)
	}
	defer encoder.Close()
	body, kind, err := readTokenizeBody(e.stdin, *api)
	if err != nil {
		return err
	}

	if *render {
		prompts, err := encoder.Render(kind, body)
		if err == nil {
			_, err = io.WriteString(e.stdout, strings.Join(prompts, "\n"))
		}
		return err
	}
	batch, media, err := encoder.EncodeBatch(kind, body)
	if err != nil {
		return err
	}
	answer := struct {
		Tokens []uint32   `json:"tokens"`
		Batch  [][]uint32 `json:"batch,omitempty"`
		// MediaLeftOut is set when the ids aren't the engine's, which alone knows an image's.
		MediaLeftOut int `json:"media_left_out,omitempty"`
	}{MediaLeftOut: media}
	for i := range batch {
		batch[i] = append([]uint32{}, batch[i]...) // no ids print as [], not null
	}
	if answer.Tokens = batch[0]; len(batch) > 1 {
		answer.Batch = batch
	}
	return json.NewEncoder(e.stdout).Encode(answer)
}

// tokenKinds has the routes whose bodies can be tokenized, by name.
var tokenKinds = map[string]tokenpool.Kind{
	"chat": tokenpool.Chat, "completions": tokenpool.Completion, "messages": tokenpool.Messages, "responses": tokenpool.Responses,
}

func readTokenizeBody(stdin io.Reader, api string) ([]byte, tokenpool.Kind, error) {
	body, err := textfile.Read(stdin, maxRequestMiB)
	if err != nil {
		return nil, 0, fmt.Errorf("read the request body: %w", err)
	}
	// The daemon's decoder takes what the engines take, such as NaN.
	var request openai.Request
	if err := request.Decode(body); err != nil {
		return nil, 0, fmt.Errorf("standard input is not a JSON object that an engine would take: %w", err)
	}
	if api != "" {
		return body, tokenKinds[api], nil
	}
	// Only the Responses API has an input that is rendered. A body with messages may be of two APIs.
	switch {
	case isGiven(body, "messages") && openai.GuessPath(body) == "/v1/messages":
		return body, tokenpool.Messages, nil
	case isGiven(body, "messages"):
		return body, tokenpool.Chat, nil
	case isGiven(body, "input"):
		return body, tokenpool.Responses, nil
	case isGiven(body, "prompt"):
		return body, tokenpool.Completion, nil
	}
	return nil, 0, errors.New("the request has neither messages nor a prompt, nor an input")
}

func isGiven(body []byte, key string) bool {
	value := openai.Member(body, key)
	return value != nil && string(value) != "null"
}
