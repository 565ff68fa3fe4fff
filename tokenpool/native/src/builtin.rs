//! The prompt formats that vLLM renders in code, where other models have a chat template.

use minijinja::Value;

use crate::data::Dict;
use crate::messages::{array, object, Conversation};
use crate::request::{flag, Prompt};
use crate::{deepseek_v32, deepseek_v4, Kind, Outcome};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    DeepSeekV32,
    DeepSeekV4,
}

impl Format {
    /// The names are those of the Go type assets.Format.
    pub fn named(name: &str) -> Outcome<Format> {
        match name {
            "deepseek_v32" => Ok(Format::DeepSeekV32),
            "deepseek_v4" => Ok(Format::DeepSeekV4),
            _ => Err(Kind::Template.with(format!("no format is named {name:?}"))),
        }
    }

    /// Renders a chat request. `variables` are those that a template would get.
    pub fn render(self, request: &Dict, variables: &Dict) -> Outcome<Prompt> {
        let mut conversation = Conversation::default();
        for message in messages(request)? {
            conversation.push(object(message, "a message")?, self == Format::DeepSeekV4)?;
        }
        let continues = flag(request, "continue_final_message", false);
        let mut prompt = Prompt::new(request, false);
        prompt.text = match self {
            Format::DeepSeekV32 => {
                deepseek_v32::render(&conversation.messages, variables, continues)?
            }
            Format::DeepSeekV4 => deepseek_v4::render(&conversation.messages, variables)?,
        };
        Ok(prompt.finish_chat(conversation.media))
    }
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
