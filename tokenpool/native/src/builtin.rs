//! The prompt formats that vLLM renders in code, where other models have a chat template.

use minijinja::Value;

use crate::data::Dict;
use crate::messages::{array, object, Conversation};
use crate::request::{flag, Prompt};
use crate::template::output_limit;
use crate::{deepseek_v32, deepseek_v4, harmony, Kind, Outcome};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    DeepSeekV32,
    DeepSeekV4,
    Harmony,
}

impl Format {
    /// The names are those of the Go type assets.Format.
    pub fn named(name: &str) -> Outcome<Format> {
        match name {
            "deepseek_v32" => Ok(Format::DeepSeekV32),
            "deepseek_v4" => Ok(Format::DeepSeekV4),
            "harmony" => Ok(Format::Harmony),
            _ => Err(Kind::Template.with(format!("no format is named {name:?}"))),
        }
    }

    /// Renders a chat request. `variables` are those that a template would get, and `settings` the
    /// configured ones among them.
    pub fn render(
        self,
        request: &Dict,
        variables: &Dict,
        settings: &Dict,
        body_bytes: usize,
    ) -> Outcome<Prompt> {
        let mut prompt = Prompt::new(request, false);
        let mut conversation = Conversation::default();
        let mut read = |as_parts| {
            (messages(request)?.iter())
                .try_for_each(|message| conversation.push(object(message, "a message")?, as_parts))
        };
        prompt.text = match self {
            Format::DeepSeekV32 => {
                read(false)?;
                let continues = flag(request, "continue_final_message", false);
                deepseek_v32::render(&conversation.messages, variables, continues)?
            }
            Format::DeepSeekV4 => {
                read(true)?;
                deepseek_v4::render(&conversation.messages, variables)?
            }
            Format::Harmony => {
                return harmony::Conversation::of_chat(request)?.render(
                    prompt,
                    settings,
                    output_limit(body_bytes),
                )
            }
        };
        Ok(prompt.finish_chat(conversation.media))
    }
}

/// Stops a prompt that grows out of proportion to its request, as indented schemas can.
pub fn check_length(text: &str, limit: usize) -> Outcome<()> {
    if text.len() > limit {
        return Err(Kind::Template.with("the output is too long"));
    }
    Ok(())
}

/// Returns a chat request's messages, of which there is at least one.
pub fn messages(request: &Dict) -> Outcome<&[Value]> {
    match request.get("messages") {
        Some(messages) if messages.is_true() => array(messages, "messages"),
        _ => Err(Kind::BadRequest.with("messages is missing or empty")),
    }
}

/// Returns the list under `key`, which is empty if there is none.
pub fn list<'v>(dict: &'v Dict, key: &str) -> Outcome<&'v [Value]> {
    dict.get(key).map_or(Ok(&[]), |items| array(items, key))
}

/// Returns the function of a tool or of a tool call.
pub fn function(holder: &Value) -> Outcome<&Dict> {
    (Dict::of(holder).and_then(|holder| Dict::of(holder.get("function")?)))
        .ok_or_else(|| Kind::BadRequest.with("a tool or a call has no function"))
}
