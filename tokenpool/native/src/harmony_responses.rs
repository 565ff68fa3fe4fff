//! How vLLM puts a Responses request into Harmony, which it does without a chat request between.

use std::collections::HashMap;

use minijinja::Value;

use crate::builtin::list;
use crate::data::Dict;
use crate::harmony::{joined_text, split_instructions, Conversation, Message};
use crate::request::Prompt;
use crate::{convert, responses_tools, Kind, Outcome};

/// The arguments after the request are those of `Conversation::render`.
pub fn render(request: &Dict, settings: &Dict, limit: usize) -> Outcome<Prompt> {
    for key in [
        "previous_response_id",
        "previous_input_messages",
        "conversation",
        "prompt",
    ] {
        if request.get(key).is_some_and(Value::is_true) {
            return Err(Kind::Unsupported.with(format!("the request has {key}")));
        }
    }
    let mut messages = Vec::new();
    let items = if request.text("input").is_some() {
        messages.push(Message::said("user", request.get("input"))?);
        Vec::new()
    } else {
        convert::objects(request, "input")?
    };
    let (additions, items): (Vec<_>, Vec<_>) =
        (items.into_iter()).partition(|item| item.text("type") == Some("additional_tools"));
    let tools = responses_tools::declared(request, &additions)?;
    // Other kinds of tool are described by the engine's tool server, or refused.
    if tools
        .iter()
        .any(|tool| tool.text("type") != Some("function"))
    {
        return Err(Kind::Unsupported.with("a tool is not a function"));
    }
    let (instructions, items) = match request.text("instructions") {
        Some(text) => (Some(text.into()), &items[..]),
        None => split_instructions(&items),
    };
    let mut names = HashMap::new();
    for item in items {
        messages.extend(message(item, &mut names)?);
    }
    let reasoning = request.get("reasoning").and_then(Dict::of);
    let conversation = Conversation {
        effort: reasoning.and_then(|reasoning| reasoning.text("effort")),
        instructions,
        functions: tools.iter().collect(),
        messages,
    };
    conversation.render(Prompt::new(&Dict::default(), false), settings, limit)
}

/// Converts one item. `names` holds the function of each call so far, by its id.
fn message<'v>(
    item: &'v Dict,
    names: &mut HashMap<&'v str, &'v str>,
) -> Outcome<Option<Message<'v>>> {
    let field = |key| {
        (item.text(key))
            .ok_or_else(|| Kind::BadRequest.with(format!("an item's {key} must be a string")))
    };
    Ok(Some(match item.text("type").unwrap_or("message") {
        "message" => match field("role")? {
            "system" | "developer" => {
                let text = joined_text(item).filter(|text| !text.is_empty());
                return Ok(text.map(|text| Message::instructions(&text)));
            }
            role => Message::said(role, item.get("content"))?,
        },
        "reasoning" => {
            let parts = list(item, "content")?.iter();
            let texts: Vec<&str> = parts
                .filter_map(|part| Dict::of(part)?.text("text"))
                .collect();
            Message::reasoning((!texts.is_empty()).then(|| texts.join("\n").into()))
        }
        "function_call" => {
            names.insert(field("call_id")?, field("name")?);
            Message::call(field("name")?, field("arguments")?)
        }
        "function_call_output" => {
            let name = (names.get(field("call_id")?))
                .ok_or_else(|| Kind::BadRequest.with("an output answers no call"))?;
            Message::result(name, field("output")?)
        }
        _ => return Err(Kind::Unsupported.with("an input item is of an unknown type")),
    }))
}
