//! Turns a request of the Responses API into the chat request that vLLM 0.35 renders for it.

use std::collections::HashSet;

use minijinja::Value;

use crate::convert::{self, child, dict, filled, list, message, objects, string};
use crate::data::Dict;
use crate::messages::required;
use crate::responses_tools::{self as tools, CUSTOM_INPUT, SEARCH_TOOL};
use crate::{Failure, Kind, Outcome};

/// `expands_references` tells whether the template prints a tool's definition for its name.
pub fn to_chat(request: &Dict, expands_references: bool) -> Outcome<Dict> {
    for key in ["previous_response_id", "conversation", "prompt"] {
        if request.get(key).is_some() {
            return Err(engine_state(key));
        }
    }
    let input = required(request, "input")?;
    let items = match input.as_str() {
        Some(_) => Vec::new(),
        None => objects(request, "input")?,
    };
    let (additions, items): (Vec<_>, Vec<_>) =
        (items.into_iter()).partition(|item| item.text("type") == Some("additional_tools"));
    let declared = tools::declared(request, &additions)?;
    let functions = tools::functions(declared.iter())?;

    let mut transcript = Transcript::default();
    if expands_references {
        let names = functions.iter().filter_map(|function| function.get("name"));
        transcript.expandable = names.cloned().collect();
    }
    if let Some(instructions) = filled(request, "instructions") {
        transcript.push(message("system", instructions.clone()));
    }
    if input.as_str().is_some() {
        transcript.push(message("user", input.clone()));
    }
    for item in &items {
        transcript.add(item)?;
    }
    transcript.close_calls();

    // Unlike the chat route, this one leaves the tokenizer's special tokens on.
    let mut chat = dict([
        ("messages", list(transcript.messages)),
        ("add_special_tokens", true.into()),
    ]);
    chat.copy(request, "chat_template_kwargs");
    if !declared.is_empty() {
        let tools = functions.into_iter().map(convert::function_tool);
        chat.set("tools", list(tools.collect()));
        chat.copy(request, "tool_choice");
        chat.copy(request, "parallel_tool_calls");
    }
    if let Some(effort) = child(request, "reasoning")?.and_then(|asked| asked.get("effort")) {
        chat.set("reasoning_effort", effort.clone());
    }
    if items.last().is_some_and(|item| is_unfinished(item)) {
        chat.set("add_generation_prompt", false);
        chat.set("continue_final_message", true);
    }
    Ok(chat)
}

fn engine_state(what: &str) -> Failure {
    Kind::Unsupported.with(format!("only the engine knows what {what} stands for"))
}

fn kind(item: &Dict) -> &str {
    item.text("type").unwrap_or("message")
}

fn is_unfinished(item: &Dict) -> bool {
    matches!(kind(item), "message" | "reasoning")
        && matches!(item.text("status"), Some("in_progress" | "incomplete"))
}

/// The text of the first part under `key`. vLLM reads no other.
fn first_text(item: &Dict, key: &str) -> Outcome<Option<Value>> {
    let parts = objects(item, key)?;
    parts.first().map(|part| string(part, "text")).transpose()
}

/// Chat messages, of which an assistant's may gather several items.
#[derive(Default)]
struct Transcript {
    messages: Vec<Dict>,
    /// The tool calls of the last message, which gets them when it is complete.
    calls: Vec<Dict>,
    /// The tools that a search's result can give by name alone.
    expandable: HashSet<Value>,
}

impl Transcript {
    fn add(&mut self, item: &Dict) -> Outcome<()> {
        match kind(item) {
            "message" => self.add_message(item)?,
            "reasoning" => {
                if filled(item, "encrypted_content").is_some() {
                    return Err(engine_state("encrypted_content"));
                }
                let text = first_text(item, "content")?.or(first_text(item, "summary")?);
                self.set_assistant("reasoning", text.unwrap_or("".into()));
            }
            "function_call" => {
                let name = tools::called_name(filled(item, "namespace"), string(item, "name")?);
                self.add_call(string(item, "call_id")?, name, string(item, "arguments")?);
            }
            "custom_tool_call" => {
                let arguments = dict([(CUSTOM_INPUT, string(item, "input")?)]);
                let arguments = convert::dumps(&arguments.value(), false)?;
                self.add_call(string(item, "call_id")?, string(item, "name")?, arguments);
            }
            "tool_search_call" => {
                let arguments = match item.get("arguments") {
                    Some(text) if text.as_str().is_some() => text.clone(),
                    Some(value) if value.is_true() => convert::dumps(value, false)?,
                    _ => "{}".into(),
                };
                self.add_call(search_id(item)?, SEARCH_TOOL.into(), arguments);
            }
            "function_call_output" | "custom_tool_call_output" => {
                let output = required(item, "output")?.clone();
                self.push(convert::tool_message(string(item, "call_id")?, output));
            }
            "tool_search_output" => {
                let found = tools::search_result(&objects(item, "tools")?, &self.expandable)?;
                self.push(convert::tool_message(search_id(item)?, found));
            }
            other => return Err(engine_state(&format!("an item of type {other:?}"))),
        }
        Ok(())
    }

    fn add_message(&mut self, item: &Dict) -> Outcome<()> {
        match item.text("role") {
            None => return Err(engine_state("an item with no role")),
            Some("assistant") => {
                let text = match item.text("content") {
                    Some(_) => Some(string(item, "content")?),
                    None => first_text(item, "content")?,
                };
                self.set_assistant("content", text.unwrap_or("".into()));
            }
            Some(_) => self.push(item.clone()),
        }
        Ok(())
    }

    fn push(&mut self, message: Dict) {
        self.close_calls();
        self.messages.push(message);
    }

    fn close_calls(&mut self) {
        if let Some(last) = self.messages.last_mut().filter(|_| !self.calls.is_empty()) {
            last.set("tool_calls", list(std::mem::take(&mut self.calls)));
        }
    }

    fn last_assistant(&mut self) -> Option<&mut Dict> {
        (self.messages.last_mut()).filter(|last| last.text("role") == Some("assistant"))
    }

    /// Gives the assistant's message its content or reasoning, or starts another if it has that.
    fn set_assistant(&mut self, key: &str, text: Value) {
        match self.last_assistant().filter(|last| !last.has(key)) {
            Some(last) => last.set(key, text),
            None => self.push(dict([("role", "assistant".into()), (key, text)])),
        }
    }

    fn add_call(&mut self, id: Value, name: Value, arguments: Value) {
        if self.last_assistant().is_none() {
            self.push(dict([("role", "assistant".into())]));
        }
        self.calls.push(convert::tool_call(id, name, arguments));
    }
}

/// A search that the client ran has a call_id. For any other, the engine supplies one.
fn search_id(item: &Dict) -> Outcome<Value> {
    (filled(item, "call_id").cloned()).ok_or_else(|| engine_state("a tool search with no call_id"))
}
