//! Reshapes a request's messages and tools as vLLM 0.35 and transformers 5 do before the template.

use minijinja::Value;

use crate::data::{Dict, List};
use crate::{json, Failure, Kind, Outcome};

/// Stands at the start of the first message with media, to find that place in the prompt.
/// It is a noncharacter, which text doesn't hold and templates don't strip.
pub const MEDIA_MARK: &str = "\u{fdd0}";
/// A first line that changes with every request of one client, which vLLM therefore drops.
pub const BILLING_HEADER: &str = "x-anthropic-billing-header";

pub fn object<'v>(value: &'v Value, what: &str) -> Outcome<&'v Dict> {
    Dict::of(value).ok_or_else(|| Kind::BadRequest.with(format!("{what} must be an object")))
}

pub fn array<'v>(value: &'v Value, what: &str) -> Outcome<&'v [Value]> {
    List::of(value).ok_or_else(|| Kind::BadRequest.with(format!("{what} must be an array")))
}

pub fn required<'v>(dict: &'v Dict, key: &str) -> Outcome<&'v Value> {
    dict.get(key)
        .ok_or_else(|| Kind::BadRequest.with(format!("{key} is missing")))
}

/// One piece of a message's text, with the part that it came from, if any.
struct Piece<'v> {
    text: Value,
    part: Option<&'v Dict>,
}

impl Piece<'_> {
    fn is_tool_reference(&self) -> bool {
        self.part
            .is_some_and(|part| part.text("type") == Some("tool_reference"))
    }

    fn as_part(&self) -> Value {
        let mut out = Dict::default();
        if self.is_tool_reference() {
            out.set("type", "tool_reference");
            out.set("name", self.text.clone());
            return out.value();
        }
        out.set("type", "text");
        out.set("text", self.text.clone());
        if let Some(part) = self.part {
            out.merge(part, |key, _| {
                !matches!(
                    key,
                    "type" | "text" | "refusal" | "thinking" | "closed" | "name" | "uuid"
                )
            });
        }
        out.value()
    }
}

fn join<'v>(texts: impl Iterator<Item = &'v Value>, separator: &str) -> Value {
    let mut texts = texts.filter(|text| text.is_true());
    let (first, second) = (texts.next(), texts.next());
    if let (Some(only), None) = (first, second) {
        return only.clone();
    }
    let texts = first.into_iter().chain(second).chain(texts);
    let texts: Vec<&str> = texts.filter_map(Value::as_str).collect();
    Value::from(texts.join(separator))
}

#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Dict>,
    /// How many images and other media were left out.
    pub media: usize,
    /// Set for messages that vLLM builds itself, whose keys no validation reorders.
    pub unvalidated: bool,
}

impl Conversation {
    /// Adds a message, with its content as a list of parts or else as one string.
    pub fn push(&mut self, message: &Dict, as_parts: bool) -> Outcome<()> {
        let role =
            (message.text("role")).ok_or_else(|| Kind::BadRequest.with("a message has no role"))?;
        let pieces = self.pieces(message, role)?;
        let content = if !as_parts {
            join(pieces.iter().map(|piece| &piece.text), "\n")
        } else if role == "tool" && !pieces.iter().any(Piece::is_tool_reference) {
            // Here empty parts still take a line.
            let texts: Vec<_> = pieces
                .iter()
                .filter_map(|piece| piece.text.as_str())
                .collect();
            Value::from(texts.join("\n"))
        } else {
            List::value(pieces.iter().map(Piece::as_part).collect())
        };

        let reasoning = message
            .get("reasoning")
            .or(message.get("reasoning_content"));
        let reasoning = reasoning.filter(|_| role == "assistant");
        let mut out = Dict::default();
        if let Some(reasoning) = reasoning {
            out.set("thinking", reasoning.clone());
        }
        out.set("role", role);
        out.set("content", content);
        match (role, message.get("tool_calls")) {
            ("assistant", Some(calls)) if calls.is_true() => {
                let reshape = |call: &Dict| tool_call(call, self.unvalidated);
                out.set("tool_calls", each(calls, "tool_calls", reshape)?);
            }
            ("tool", _) => out.copy(message, "tool_call_id"),
            _ => {}
        }
        if let Some(reasoning) = reasoning {
            out.set("reasoning", reasoning.clone());
            out.set("reasoning_content", reasoning.clone());
        }
        out.copy(message, "name");
        out.copy(message, "task");
        if role == "developer" {
            out.copy(message, "tools");
        }
        self.messages.push(out);
        Ok(())
    }

    fn pieces<'v>(&mut self, message: &'v Dict, role: &str) -> Outcome<Vec<Piece<'v>>> {
        let content = message.get("content");
        let refusal = message
            .get("refusal")
            .filter(|text| role == "assistant" && text.is_true());
        let parts = match content
            .filter(|content| content.is_true())
            .or(refusal)
            .or(content)
        {
            None => &[],
            Some(text) if text.as_str().is_some() => std::slice::from_ref(text),
            Some(parts) => array(parts, "content that is no string")?,
        };
        let media_before = self.media;
        let mut pieces = Vec::with_capacity(parts.len());
        for part in parts {
            let (text, part) = match part.as_str() {
                Some(_) => (Some(part), None),
                None => {
                    let part = object(part, "a content part")?;
                    (self.text_of(part)?, Some(part))
                }
            };
            let Some(mut text) = text.cloned() else {
                continue;
            };
            let Some(plain) = text.as_str() else {
                return Err(Kind::BadRequest.with("a content part's text must be a string"));
            };
            if role == "system" && plain.starts_with(BILLING_HEADER) {
                match plain.split_once('\n') {
                    None | Some((_, "")) => continue,
                    Some((_, rest)) => text = Value::from(rest),
                }
            }
            pieces.push(Piece { text, part });
        }
        if media_before == 0 && self.media > 0 {
            pieces.insert(
                0,
                Piece {
                    text: Value::from(MEDIA_MARK),
                    part: None,
                },
            );
        }
        Ok(pieces)
    }

    fn text_of<'v>(&mut self, part: &'v Dict) -> Outcome<Option<&'v Value>> {
        match part.text("type") {
            Some(key @ ("text" | "refusal")) => Ok(part.get(key)),
            Some("input_text" | "output_text") => required(part, "text").map(Some),
            Some("thinking") => required(part, "thinking").map(Some),
            Some("tool_reference") => required(part, "name").map(Some),
            _ => {
                self.media += 1;
                Ok(None)
            }
        }
    }

    /// For a template that doesn't know the developer role: such messages become system
    /// messages, and all of those become one, at the start.
    pub fn fold_developer_messages(&mut self) {
        let is_system =
            |message: &Dict| matches!(message.text("role"), Some("system" | "developer"));
        let mut system = Dict::default();
        if self.messages[1..].iter().any(is_system) {
            let contents = self.messages.iter().filter(|message| is_system(message));
            let contents: Vec<Value> = contents.map(text_content).collect();
            system.set("role", "system");
            system.set("content", join(contents.iter(), "\n\n"));
        } else {
            system.merge(&self.messages[0], |key, _| key != "tools");
            system.set("role", "system");
        }
        self.messages.retain(|message| !is_system(message));
        self.messages.insert(0, system);
    }
}

fn text_content(message: &Dict) -> Value {
    let content = message.get("content").cloned().unwrap_or_default();
    let Some(parts) = List::of(&content) else {
        return content;
    };
    let texts: Vec<_> = parts
        .iter()
        .filter_map(|part| Dict::of(part)?.text("text"))
        .collect();
    Value::from(texts.join("\n"))
}

fn each(items: &Value, what: &str, reshape: impl Fn(&Dict) -> Outcome<Dict>) -> Outcome<Value> {
    let items = array(items, what)?.iter();
    let items = items.map(|item| Ok(reshape(object(item, &format!("each of {what}"))?)?.value()));
    Ok(List::value(items.collect::<Outcome<_>>()?))
}

/// Validation puts the declared keys first, in their declared order.
fn tool_call(call: &Dict, unvalidated: bool) -> Outcome<Dict> {
    let given = object(required(call, "function")?, "a tool call's function")?;
    let arguments = match given.text("arguments").map(json::parse) {
        None => given.get("arguments").cloned(),
        Some(Err(Failure(Kind::BadRequest, _))) => None,
        Some(parsed) => Some(parsed?),
    };
    let arguments = arguments.filter(|arguments| Dict::of(arguments).is_some());
    let mut function = Dict::default();
    if unvalidated {
        function.copy(given, "name");
    }
    function.set(
        "arguments",
        arguments.unwrap_or_else(|| Dict::default().value()),
    );
    function.copy(given, "name");
    function.merge(given, |key, _| key != "arguments");

    let mut out = Dict::default();
    out.copy(call, "id");
    out.set("function", function.value());
    out.copy(call, "type");
    out.merge(call, |key, _| key != "function");
    Ok(out)
}

pub fn tools(tools: &Value) -> Outcome<Value> {
    each(tools, "tools", |tool| {
        let given = object(required(tool, "function")?, "a tool's function")?;
        let mut function = Dict::default();
        function.set("name", required(given, "name")?.clone());
        for key in ["description", "parameters"] {
            function.set(key, given.get(key).cloned().unwrap_or(Value::from(())));
        }
        function.copy(given, "strict");
        function.copy(tool, "defer_loading");
        function.copy(given, "defer_loading");

        let mut out = Dict::default();
        out.set("type", "function");
        out.set("function", function.value());
        out.copy(tool, "defer_loading");
        Ok(out)
    })
}
