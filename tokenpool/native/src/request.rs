//! Turns the body of a request into the prompt that vLLM would encode.

use std::sync::OnceLock;

use minijinja::Value;

use crate::builtin::{self, Format};
use crate::data::{Dict, List};
use crate::messages::{self, array, object, Conversation, MEDIA_MARK};
use crate::python::is_space;
use crate::template::{output_limit, Template};
use crate::{anthropic, deepseek_v4, harmony_responses, json, kimi, responses, Kind, Outcome};

/// What transformers appends to a message that is to be continued, to find its end.
const CONTINUE_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";
/// A token of gpt-oss's format, which has a conversion of its own on the Responses route.
const HARMONY_MARK: &str = "<|channel|>analysis";

/// The API that a conversation is written in. The values are those of the Go type.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
#[allow(dead_code)] // only the caller makes some of these
pub enum Api {
    Chat,
    Messages,
    Responses,
}

/// One prompt or a batch, as text or as ids. See the Go type of the same name.
pub struct Prompt {
    pub text: String,
    pub ids: Vec<u32>,
    pub ends: Vec<usize>,
    pub breaks: Vec<usize>,
    pub exact_bytes: Option<usize>,
    pub media: usize,
    pub keep_tokens: isize,
    pub keep_side: u8,
    pub add_special_tokens: bool,
}

impl Prompt {
    pub fn new(request: &Dict, add_special_tokens: bool) -> Prompt {
        let keep = request
            .get("truncate_prompt_tokens")
            .and_then(Value::as_i64);
        Prompt {
            text: String::new(),
            ids: Vec::new(),
            ends: Vec::new(),
            breaks: Vec::new(),
            exact_bytes: None,
            media: 0,
            keep_tokens: keep.unwrap_or(-1) as isize,
            keep_side: match request.text("truncation_side") {
                Some("right") => 1,
                Some("left") => 2,
                _ => 0,
            },
            add_special_tokens: flag(request, "add_special_tokens", add_special_tokens),
        }
    }

    /// Ends the one prompt of a chat, which is exact up to its first media.
    pub fn finish_chat(mut self, media: usize) -> Prompt {
        if media > 0 {
            self.media = media;
            self.exact_bytes = Some(self.text.find(MEDIA_MARK).unwrap_or(0));
            self.text = self.text.replacen(MEDIA_MARK, "", 1);
        }
        self.ends.push(self.text.len());
        self
    }

    fn push_ids(&mut self, ids: &[Value]) -> Outcome<()> {
        for id in ids {
            let id = id.as_i64().and_then(|id| u32::try_from(id).ok());
            self.ids.push(id.ok_or_else(|| {
                Kind::BadRequest.with("prompt holds something that is no token id")
            })?);
        }
        self.ends.push(self.ids.len());
        Ok(())
    }
}

pub fn flag(request: &Dict, key: &str, default: bool) -> bool {
    request.get(key).map_or(default, Value::is_true)
}

fn parse(body: &[u8]) -> Outcome<Value> {
    let body = simdutf8::basic::from_utf8(body)
        .map_err(|_| Kind::BadRequest.with("the body is not UTF-8"))?;
    json::parse(body.strip_prefix('\u{feff}').unwrap_or(body))
}

pub fn completion(body: &[u8], format: Option<Format>) -> Outcome<Prompt> {
    let request = parse(body)?;
    let request = object(&request, "the body")?;
    if request.get("prompt_embeds").is_some() {
        return Err(Kind::Unsupported.with("prompt_embeds have no token ids"));
    }
    let given =
        (request.get("prompt")).ok_or_else(|| Kind::BadRequest.with("prompt is missing"))?;
    let batch = match given.as_str() {
        Some(_) => std::slice::from_ref(given),
        None => array(given, "a prompt that is no string")?,
    };
    let suffix = (request.text("suffix")).filter(|_| format == Some(Format::DeepSeekV4));
    if suffix.is_some_and(|suffix| suffix.len() * batch.len() > output_limit(body.len())) {
        return Err(Kind::Unsupported.with("the suffix is too long for this many prompts"));
    }
    let mut prompt = Prompt::new(request, true);
    match batch.first() {
        None => return Err(Kind::BadRequest.with("prompt is empty")),
        Some(first) if first.is_number() => prompt.push_ids(batch)?,
        Some(first) if first.as_str().is_some() => {
            for text in batch {
                let mixed = || Kind::BadRequest.with("prompt mixes text with other values");
                let text = text.as_str().ok_or_else(mixed)?;
                match suffix {
                    Some(suffix) => deepseek_v4::write_fill_in(&mut prompt.text, text, suffix),
                    None => prompt.text.push_str(text),
                }
                prompt.ends.push(prompt.text.len());
            }
        }
        Some(_) => {
            for ids in batch {
                match array(ids, "each prompt of a batch of ids")? {
                    [] => return Err(Kind::BadRequest.with("a prompt is empty")),
                    ids => prompt.push_ids(ids)?,
                }
            }
        }
    }
    Ok(prompt)
}

/// A model's chat templates, with the settings of the engine that bear on them.
pub struct Renderer {
    pub format: Option<Format>,
    kimi_tools: bool,
    default: Option<Template>,
    tool_use: Option<Template>,
    /// Special tokens and the engine's default template arguments.
    variables: Dict,
    content_as_parts: Option<bool>,
    /// Learnt at the first Messages request.
    messages_settings: OnceLock<anthropic::Settings>,
}

impl Renderer {
    /// Reads the JSON form of the Go type RendererOptions.
    pub fn new(settings: &[u8]) -> Outcome<Renderer> {
        let settings = parse(settings)?;
        let settings = object(&settings, "the settings")?;
        let compile = |key| {
            let template = settings.text(key).map(Template::compile);
            template
                .transpose()
                .map_err(|cause| Kind::Template.with(cause))
        };
        Ok(Renderer {
            format: settings.text("format").map(Format::named).transpose()?,
            kimi_tools: flag(settings, "kimi_tools", false),
            default: compile("template")?,
            tool_use: compile("tool_template")?,
            variables: settings
                .get("variables")
                .and_then(Dict::of)
                .cloned()
                .unwrap_or_default(),
            content_as_parts: settings
                .text("content_format")
                .map(|format| format == "openai"),
            messages_settings: OnceLock::new(),
        })
    }

    /// Renders a body, by way of the chat request that vLLM makes of it.
    pub fn read(&self, api: Api, body: &[u8]) -> Outcome<Prompt> {
        let request = parse(body)?;
        let request = object(&request, "the body")?;
        let chat = match api {
            Api::Chat => without_empty_tools(request),
            Api::Messages => {
                let settings =
                    (self.messages_settings).get_or_init(|| anthropic::Settings::probe(self));
                anthropic::to_chat(request, settings)?
            }
            Api::Responses if self.format == Some(Format::Harmony) => {
                return harmony_responses::render(
                    request,
                    &self.variables,
                    output_limit(body.len()),
                )
            }
            Api::Responses if self.templates().any(|t| t.mentions(HARMONY_MARK)) => {
                return Err(Kind::Unsupported.with("vLLM renders this model without its template"))
            }
            Api::Responses => responses::to_chat(request, self.expands_tool_references())?,
        };
        self.chat(api, &chat, body.len())
    }

    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        self.tool_use.iter().chain(&self.default)
    }

    fn expands_tool_references(&self) -> bool {
        self.templates().next().is_some_and(|template| {
            self.content_as_parts.unwrap_or(template.loops_over_content)
                && template.mentions("tool_reference")
        })
    }

    /// Renders a chat request that was made from `body_bytes` in the given API.
    pub fn chat(&self, api: Api, request: &Dict, body_bytes: usize) -> Outcome<Prompt> {
        if request.get("chat_template").is_some_and(Value::is_true) {
            return Err(Kind::Unsupported.with("the request brings its own chat_template"));
        }
        let mut variables = self.variables(request)?;
        if let Some(format) = self.format {
            return format.render(request, &variables, &self.variables, body_bytes);
        }
        let template = (self.tool_use.as_ref())
            .filter(|_| variables.get("tools").is_some())
            .or(self.default.as_ref())
            .ok_or_else(|| Kind::NoTemplate.with("the model has no chat template"))?;
        if self.kimi_tools {
            kimi::prepare_tools(&mut variables, template, output_limit(body_bytes))?;
        }

        let mut conversation = self.conversation(api, request, template)?;
        let continues = flag(request, "continue_final_message", false);
        if continues {
            if flag(request, "add_generation_prompt", true) {
                return Err(Kind::BadRequest
                    .with("continue_final_message needs add_generation_prompt set to false"));
            }
            mark_end(&mut conversation)?;
        }
        let messages = conversation.messages.into_iter().map(Dict::value);
        variables.set("messages", List::value(messages.collect()));

        let mut prompt = Prompt::new(request, false);
        prompt.text = (template.render(variables.value(), body_bytes))
            .map_err(|cause| Kind::Template.with(cause))?;
        if continues {
            cut_at_mark(&mut prompt.text)?;
        }
        Ok(prompt.finish_chat(conversation.media))
    }

    fn conversation(&self, api: Api, request: &Dict, template: &Template) -> Outcome<Conversation> {
        let given = builtin::messages(request)?;
        let as_parts = self.content_as_parts.unwrap_or(template.loops_over_content);
        let mut conversation = Conversation {
            unvalidated: api == Api::Responses,
            ..Conversation::default()
        };
        for message in given {
            conversation.push(object(message, "a message")?, as_parts)?;
        }
        if (conversation.messages.iter()).any(|message| message.text("role") == Some("developer"))
            && !template.mentions("\"developer\"")
            && !template.mentions("'developer'")
        {
            conversation.fold_developer_messages();
        }
        Ok(conversation)
    }

    /// Gathers the template's variables. Each source overrides those before it.
    fn variables(&self, request: &Dict) -> Outcome<Dict> {
        let is_set = |_: &str, value: &Value| !value.is_none() && value.as_str() != Some("auto");
        let mut variables = self.variables.clone();
        let tools = request.get("tools").map(messages::tools).transpose()?;
        variables.set("tools", tools.unwrap_or(Value::from(())));
        variables.set("documents", ());

        let kwargs = request.get("chat_template_kwargs");
        let kwargs = kwargs
            .map(|kwargs| object(kwargs, "chat_template_kwargs"))
            .transpose()?;
        if let Some(kwargs) = kwargs {
            variables.merge(kwargs, is_set);
        }
        variables.set(
            "add_generation_prompt",
            flag(request, "add_generation_prompt", true),
        );
        variables.copy(request, "documents");
        variables.copy(request, "reasoning_effort");
        if let Some(effort) = request.text("reasoning_effort") {
            if !kwargs.is_some_and(|kwargs| kwargs.has("enable_thinking")) {
                variables.set("enable_thinking", effort != "none");
            }
        }
        Ok(variables)
    }
}

/// The chat route takes an empty list of tools for none. The other routes pass one to the template.
fn without_empty_tools(request: &Dict) -> Dict {
    let mut chat = Dict::default();
    chat.merge(request, |key, value| key != "tools" || value.is_true());
    chat
}

fn mark_end(conversation: &mut Conversation) -> Outcome<()> {
    let nothing = || Kind::BadRequest.with("the final message has no text to continue");
    let append = |dict: &mut Dict, key: &str| {
        dict.set(
            key,
            [dict.text(key).ok_or_else(nothing)?, CONTINUE_MARK].concat(),
        );
        Ok(())
    };
    let last = conversation.messages.last_mut().ok_or_else(nothing)?;
    let Some(mut parts) = last
        .get("content")
        .and_then(List::of)
        .map(<[Value]>::to_vec)
    else {
        return append(last, "content");
    };
    let has_text = |part: &&mut Value| Dict::of(part).is_some_and(|part| part.has("text"));
    let part = parts.iter_mut().rfind(has_text).ok_or_else(nothing)?;
    let mut marked = object(part, "a content part")?.clone();
    append(&mut marked, "text")?;
    *part = marked.value();
    last.set("content", List::value(parts));
    Ok(())
}

fn cut_at_mark(text: &mut String) -> Outcome<()> {
    let at = (text.rfind(CONTINUE_MARK.trim_end()))
        .ok_or_else(|| Kind::Template.with("the template drops the message to continue"))?;
    // A template that trimmed the mark's space would have trimmed the message too.
    let end = match text[at..].starts_with(CONTINUE_MARK) {
        true => at,
        false => text[..at].trim_end_matches(is_space).len(),
    };
    text.truncate(end);
    Ok(())
}
