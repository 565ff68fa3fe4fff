//! Harmony, the prompt format of gpt-oss, and how vLLM puts a chat request into it.
//!
//! The engine encodes each piece of text by itself, and as plain text even where it spells a
//! special token. The prompt's breaks have our tokenizer do the same.

use std::borrow::Cow;
use std::collections::HashMap;

use minijinja::Value;

use crate::builtin::{self, list};
use crate::data::{Dict, List};
use crate::messages::{array, object};
use crate::request::Prompt;
use crate::{filters, harmony_tools, Kind, Outcome};

const ANALYSIS: &str = "analysis";
const COMMENTARY: &str = "commentary";
const FINAL: &str = "final";

/// One message, less the marks that frame it.
pub struct Message<'v> {
    /// The author, and for a call its recipient.
    address: Vec<&'v str>,
    channel: Option<&'static str>,
    /// What follows the channel's name.
    remark: &'static str,
    end: &'static str,
    texts: Vec<Cow<'v, str>>,
}

impl<'v> Message<'v> {
    fn new(
        address: &[&'v str],
        channel: Option<&'static str>,
        text: impl Into<Cow<'v, str>>,
    ) -> Self {
        Message {
            address: address.to_vec(),
            channel,
            remark: "",
            end: "<|end|>",
            texts: vec![text.into()],
        }
    }

    /// A user's message or an assistant's answer.
    pub fn said(role: &'v str, content: Option<&'v Value>) -> Outcome<Self> {
        if !matches!(role, "user" | "assistant") {
            return Err(Kind::BadRequest.with("a message has an unknown role"));
        }
        let texts = texts(content)?.into_iter().map(Cow::from).collect();
        Ok(Message {
            texts,
            ..Message::new(&[role], (role == "assistant").then_some(FINAL), "")
        })
    }

    pub fn instructions(text: &str) -> Self {
        Message::new(&["developer"], None, instructions(text))
    }

    /// Reasoning that a client sends back without its text still leaves a message.
    pub fn reasoning(text: Option<Cow<'v, str>>) -> Self {
        Message::new(
            &["assistant"],
            text.as_ref().map(|_| ANALYSIS),
            text.unwrap_or_default(),
        )
    }

    pub fn call(name: &'v str, arguments: &'v str) -> Self {
        let address = ["assistant to=functions.", name];
        Message {
            remark: " json",
            end: "<|call|>",
            ..Message::new(&address, Some(COMMENTARY), arguments)
        }
    }

    pub fn result(name: &'v str, output: impl Into<Cow<'v, str>>) -> Self {
        Message {
            remark: " to=assistant",
            ..Message::new(&["functions.", name], Some(COMMENTARY), output)
        }
    }

    fn write(&self, prompt: &mut Prompt) {
        prompt.text.push_str("<|start|>");
        write_plain(prompt, &self.address.concat());
        if let Some(channel) = self.channel {
            prompt.text.extend(["<|channel|>", channel, self.remark]);
        }
        prompt.text.push_str("<|message|>");
        for (at, text) in self
            .texts
            .iter()
            .filter(|text| !text.is_empty())
            .enumerate()
        {
            if at > 0 {
                prompt.breaks.push(prompt.text.len());
            }
            write_plain(prompt, text);
        }
        prompt.text.push_str(self.end);
    }
}

/// Writes text with a break inside whatever looks like a special token. The break goes between
/// the name and `|>`, where the tokenizer's pattern ends a word anyway.
fn write_plain(prompt: &mut Prompt, text: &str) {
    let start = prompt.text.len();
    for at in memchr::memmem::find_iter(text.as_bytes(), "|>") {
        let before_name =
            text[..at].trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        if before_name.ends_with("<|") && text.as_bytes()[at - 1].is_ascii_alphanumeric() {
            prompt.breaks.push(start + at);
        }
    }
    prompt.text.push_str(text);
}

fn instructions(text: &str) -> String {
    ["# Instructions\n\n", text].concat()
}

/// Returns the text of each part of a message's content. The engine ignores images and the like.
fn texts(content: Option<&Value>) -> Outcome<Vec<&str>> {
    let parts = match content {
        None => &[],
        Some(text) if text.as_str().is_some() => std::slice::from_ref(text),
        Some(parts) => array(parts, "content that is no string")?,
    };
    let texts = parts
        .iter()
        .map(|part| part.as_str().or_else(|| Dict::of(part)?.text("text")));
    Ok(texts.map(Option::unwrap_or_default).collect())
}

/// Returns a message's content as one text, or nothing if no part has any.
pub fn joined_text(message: &Dict) -> Option<Cow<'_, str>> {
    let Some(parts) = message.get("content").and_then(List::of) else {
        return message.text("content").map(Cow::from);
    };
    let texts = parts
        .iter()
        .filter_map(|part| part.as_str().or_else(|| Dict::of(part)?.text("text")));
    let texts: Vec<&str> = texts.collect();
    (!texts.is_empty()).then(|| texts.concat().into())
}

/// Takes the first message for the instructions, if it is the system's or a developer's.
pub fn split_instructions<'s, 'v>(
    messages: &'s [&'v Dict],
) -> (Option<Cow<'v, str>>, &'s [&'v Dict]) {
    match messages {
        [first, rest @ ..] if matches!(first.text("role"), Some("system" | "developer")) => {
            (joined_text(first), rest)
        }
        _ => (None, messages),
    }
}

/// A request in Harmony's terms.
pub struct Conversation<'v> {
    pub effort: Option<&'v str>,
    pub instructions: Option<Cow<'v, str>>,
    /// Each has a name, and perhaps a description and parameters.
    pub functions: Vec<&'v Dict>,
    pub messages: Vec<Message<'v>>,
}

impl<'v> Conversation<'v> {
    pub fn of_chat(request: &'v Dict) -> Outcome<Self> {
        let given = builtin::messages(request)?.iter();
        let given = given.map(|message| object(message, "a message"));
        let given = given.collect::<Outcome<Vec<_>>>()?;
        let (instructions, given) = split_instructions(&given);
        let mut names = HashMap::new();
        for &message in given {
            for call in list(message, "tool_calls")? {
                let id = Dict::of(call).and_then(|call| call.text("id"));
                names.insert(
                    id,
                    builtin::function(call)?.text("name").unwrap_or_default(),
                );
            }
        }
        let mut messages = Vec::with_capacity(given.len());
        for &message in given {
            match message.text("role").unwrap_or_default() {
                "system" | "developer" => {
                    messages.extend(joined_text(message).map(|text| Message::instructions(&text)))
                }
                "assistant" => push_assistant(&mut messages, message)?,
                "tool" => {
                    let name = names.get(&message.text("tool_call_id")).unwrap_or(&"");
                    messages.push(Message::result(
                        name,
                        joined_text(message).unwrap_or_default(),
                    ));
                }
                role => messages.push(Message::said(role, message.get("content"))?),
            }
        }
        Ok(Conversation {
            effort: request.text("reasoning_effort"),
            instructions,
            functions: (list(request, "tools")?.iter().map(builtin::function))
                .collect::<Outcome<_>>()?,
            messages,
        })
    }

    /// Fills the prompt, up to about `limit` bytes. `settings` are the configured template variables.
    pub fn render(&self, mut prompt: Prompt, settings: &Dict, limit: usize) -> Outcome<Prompt> {
        let preamble = [Some(self.system(settings)?), self.developer(limit)?];
        // Reasoning is kept only since the last answer.
        let last_answer =
            (self.messages.iter()).rposition(|message| message.channel == Some(FINAL));
        let kept = (self.messages.iter().enumerate())
            .filter(|(at, message)| message.channel != Some(ANALYSIS) || Some(*at) > last_answer);
        for message in preamble
            .iter()
            .flatten()
            .chain(kept.map(|(_, message)| message))
        {
            message.write(&mut prompt);
            builtin::check_length(&prompt.text, limit)?;
        }
        prompt.text.push_str("<|start|>assistant");
        prompt.add_special_tokens = false;
        Ok(prompt.finish_chat(0))
    }

    fn system(&self, settings: &Dict) -> Outcome<Message<'v>> {
        let effort = self.effort.unwrap_or("medium");
        if !matches!(effort, "low" | "medium" | "high") {
            return Err(Kind::BadRequest.with("the reasoning effort must be low, medium or high"));
        }
        let date = match settings.text("start_date") {
            Some(date) => date.to_owned(),
            None => {
                filters::strftime_now("%Y-%m-%d").map_err(|cause| Kind::Template.with(cause))?
            }
        };
        let mut text = format!(
            "You are ChatGPT, a large language model trained by OpenAI.\n\
             Knowledge cutoff: 2024-06\nCurrent date: {date}\n\nReasoning: {effort}\n\n\
             # Valid channels: analysis, commentary, final. Channel must be included for every message."
        );
        if !self.functions.is_empty() {
            text.push_str("\nCalls to these tools must go to the commentary channel: 'functions'.");
        }
        Ok(Message::new(&["system"], None, text))
    }

    fn developer(&self, limit: usize) -> Outcome<Option<Message<'v>>> {
        if self.functions.is_empty() {
            let text = self.instructions.as_deref().filter(|text| !text.is_empty());
            return Ok(text.map(Message::instructions));
        }
        let before = self
            .instructions
            .as_deref()
            .map(|text| instructions(text) + "\n\n");
        let text = harmony_tools::declare(before.unwrap_or_default(), &self.functions, limit)?;
        Ok(Some(Message::new(&["developer"], None, text)))
    }
}

fn push_assistant<'v>(messages: &mut Vec<Message<'v>>, message: &'v Dict) -> Outcome<()> {
    let reasoning = (message
        .text("reasoning")
        .or(message.text("reasoning_content")))
    .filter(|text| !text.is_empty())
    .map(|text| Message::reasoning(Some(text.into())));
    let calls = list(message, "tool_calls")?;
    if calls.is_empty() {
        messages.extend(reasoning);
        let answer = Message::said("assistant", message.get("content"))?;
        if answer.texts.first().is_some_and(|text| !text.is_empty()) {
            messages.push(answer);
        }
        return Ok(());
    }
    let preface = joined_text(message).filter(|text| !text.is_empty());
    messages.extend(preface.map(|text| Message::new(&["assistant"], Some(COMMENTARY), text)));
    messages.extend(reasoning);
    for call in calls {
        let function = builtin::function(call)?;
        let field = |key| function.text(key).unwrap_or_default();
        messages.push(Message::call(field("name"), field("arguments")));
    }
    Ok(())
}
