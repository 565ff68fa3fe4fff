//! Turns a request of Anthropic's Messages API into the chat request that vLLM 0.35 makes of it.

use std::collections::HashMap;

use minijinja::Value;

use crate::convert::{self, child, dict, filled, join, list, message, objects, string};
use crate::data::Dict;
use crate::messages::{required, BILLING_HEADER};
use crate::request::{Api, Renderer};
use crate::template::Template;
use crate::{Failure, Kind, Outcome};

const THINKING_EFFORTS: [&str; 5] = ["low", "medium", "high", "xhigh", "max"];

/// The two choices that vLLM makes for a model by trying its template.
pub struct Settings {
    /// System messages inside the conversation join the first, because the template refuses them.
    merges_system: bool,
    /// The reasoning effort of a request that disables thinking.
    effort_when_disabled: &'static str,
}

impl Settings {
    pub fn probe(renderer: &Renderer) -> Settings {
        let greeting = |effort: &str| {
            let messages = list(vec![message("user", "Hi".into())]);
            let request = dict([("messages", messages), ("reasoning_effort", effort.into())]);
            let prompt = renderer.chat(Api::Chat, &request, 0);
            prompt.ok().map(|prompt| (prompt.text, prompt.ids))
        };
        let off = greeting("none");
        let can_disable = off.is_some() && (THINKING_EFFORTS.iter()).all(|on| greeting(on) != off);
        let keeps_system = match renderer.templates().next() {
            Some(_) => renderer.templates().all(takes_later_system_message),
            None => renders_system_in_place(renderer) == Some(true),
        };
        Settings {
            merges_system: !keeps_system,
            effort_when_disabled: if can_disable { "none" } else { "low" },
        }
    }
}

/// vLLM tries this in plain Jinja, without special tokens or the additions of transformers.
fn takes_later_system_message(template: &Template) -> bool {
    let roles = ["system", "user", "system", "user"];
    let messages = roles.map(|role| message(role, "t".into()));
    let variables = dict([
        ("messages", list(messages.into())),
        ("add_generation_prompt", false.into()),
        ("strftime_now", Value::UNDEFINED),
    ]);
    !template.has_generation_blocks && template.render(variables.value(), 0).is_ok()
}

/// The test for a model with no template: a later system message must stay where it is, as a turn
/// unlike a user's, and the assistant's turn must still open after it.
fn renders_system_in_place(renderer: &Renderer) -> Option<bool> {
    const TEXTS: [&str; 4] = ["SYSA", "USRA", "SYSB", "USRB"];
    let render = |roles: &[&str]| {
        let turns = roles.iter().zip(TEXTS);
        let turns = turns.map(|(role, text)| message(role, text.into()));
        let request = dict([("messages", list(turns.collect()))]);
        Some(renderer.chat(Api::Chat, &request, 0).ok()?.text)
    };
    fn before_third(text: &str) -> Option<&str> {
        let (_, rest) = text.split_once(TEXTS[0])?.1.split_once(TEXTS[1])?;
        Some(rest.split_once(TEXTS[2])?.0)
    }
    let whole = render(&["system", "user", "system", "user"])?;
    let ending_in_system = render(&["system", "user", "system"])?;
    let ending_in_user = render(&["system", "user", "user"])?;
    let marker = before_third(&whole)?;
    let (_, opening) = whole.split_once(TEXTS[2])?.1.split_once(TEXTS[3])?;
    Some(
        !marker.trim().is_empty()
            && Some(marker) != before_third(&ending_in_user)
            && ending_in_system.ends_with(&[TEXTS[2], opening].concat()),
    )
}

pub fn to_chat(request: &Dict, settings: &Settings) -> Outcome<Dict> {
    let turns = objects(request, "messages")?;
    let mut system = match request.get("system") {
        Some(text) if text.as_str().is_some() => Vec::from_iter(filled(request, "system").cloned()),
        _ => system_texts(request, "system")?,
    };
    let mut messages = Vec::with_capacity(turns.len() + 1);
    for turn in &turns {
        match turn.text("role") {
            Some("system") if settings.merges_system => {
                system.extend(system_texts(turn, "content")?)
            }
            Some("system") => messages.extend(system_message(&system_texts(turn, "content")?)),
            Some(role @ ("user" | "assistant")) => push_turn(&mut messages, role, turn)?,
            _ => return Err(Kind::BadRequest.with("a role must be user, assistant or system")),
        }
    }
    messages.splice(..0, system_message(&system));

    let mut chat = dict([("messages", list(messages))]);
    chat.copy(request, "chat_template_kwargs");
    set_output(&mut chat, request, settings)?;
    set_tools(&mut chat, request, &turns)?;
    Ok(chat)
}

fn unknown_block(block: &Dict) -> Failure {
    let kind = block.text("type").unwrap_or_default();
    Kind::BadRequest.with(format!("vLLM takes no content block of type {kind:?} here"))
}

/// The texts under `key`, less Claude Code's billing header.
fn system_texts(parent: &Dict, key: &str) -> Outcome<Vec<Value>> {
    let mut texts = Vec::new();
    if parent.text(key).is_some() {
        texts.push(string(parent, key)?);
    } else {
        for block in objects(parent, key)? {
            if block.text("type") == Some("text") && filled(block, "text").is_some() {
                texts.push(string(block, "text")?);
            }
        }
    }
    texts.retain(|text| {
        (text.as_str()).is_some_and(|text| !text.is_empty() && !text.starts_with(BILLING_HEADER))
    });
    Ok(texts)
}

fn system_message(texts: &[Value]) -> Option<Dict> {
    (!texts.is_empty()).then(|| message("system", join(texts, "")))
}

fn text_part(text: Value) -> Dict {
    dict([("type", "text".into()), ("text", text)])
}

/// Only the place of an image matters, so its data is left behind.
fn image_part() -> Dict {
    dict([("type", "image_url".into())])
}

fn text_or_empty(block: &Dict, key: &str) -> Outcome<Value> {
    block.get(key).map_or(Ok("".into()), |_| string(block, key))
}

/// Adds a user's or an assistant's turn. A user's tool results come first, as messages of their own.
fn push_turn(messages: &mut Vec<Dict>, role: &str, turn: &Dict) -> Outcome<()> {
    let content = required(turn, "content")?;
    if content.as_str().is_some() {
        messages.push(message(role, content.clone()));
        return Ok(());
    }
    let (mut parts, mut calls, mut thoughts) = (Vec::new(), Vec::new(), Vec::new());
    for block in objects(turn, "content")? {
        match block.text("type").unwrap_or_default() {
            "text" if filled(block, "text").is_some() => {
                parts.push(text_part(string(block, "text")?))
            }
            "image" if filled(block, "source").is_some() => parts.push(image_part()),
            "thinking" if block.get("thinking").is_some() => {
                thoughts.push(string(block, "thinking")?)
            }
            "tool_use" => calls.push(tool_call(block)?),
            "tool_result" if role == "user" => push_tool_result(messages, block)?,
            "tool_result" => parts.push(quoted_tool_result(block)?),
            "text" | "image" | "thinking" | "redacted_thinking" | "tool_reference" => {}
            _ => return Err(unknown_block(block)),
        }
    }
    let mut out = dict([("role", role.into())]);
    if !thoughts.is_empty() {
        out.set("reasoning", join(&thoughts, ""));
    }
    if !calls.is_empty() {
        out.set("tool_calls", list(calls));
    }
    match &parts[..] {
        [] if role == "user" => return Ok(()),
        [] => {}
        [only] if only.has("text") => out.set("content", string(only, "text")?),
        _ => out.set("content", list(parts)),
    }
    messages.push(out);
    Ok(())
}

fn tool_call(block: &Dict) -> Outcome<Dict> {
    if filled(block, "id").is_none() {
        return Err(Kind::Unsupported.with("the engine makes up an id for a tool_use with none"));
    }
    let arguments = match filled(block, "input") {
        Some(input) => convert::dumps(input, true)?,
        None => "{}".into(),
    };
    let (id, name) = (string(block, "id")?, text_or_empty(block, "name")?);
    Ok(convert::tool_call(id, name, arguments))
}

/// A result in an assistant's turn becomes text, as Python prints it.
fn quoted_tool_result(block: &Dict) -> Outcome<Dict> {
    let content = match filled(block, "content") {
        Some(text) if text.as_str().is_some() => text.clone(),
        Some(blocks) => convert::repr(blocks)?,
        None => "".into(),
    };
    Ok(text_part(join(&["Tool result: ".into(), content], "")))
}

/// Adds a tool message, and then a user's message with the result's images.
fn push_tool_result(messages: &mut Vec<Dict>, result: &Dict) -> Outcome<()> {
    let (mut texts, mut images, mut references) = (Vec::new(), Vec::new(), Vec::new());
    if result.text("content").is_some() {
        texts.push(string(result, "content")?);
    } else {
        for block in objects(result, "content")? {
            match block.text("type") {
                Some("text") => texts.push(text_or_empty(block, "text")?),
                Some("image") => images.push(image_part()),
                Some("tool_reference") => {
                    let name = filled(block, "tool_name").or(filled(block, "name"));
                    references.extend(name.cloned().map(convert::tool_reference));
                }
                _ => {}
            }
        }
    }
    let mut content = join(&texts, "\n");
    if !references.is_empty() {
        references.extend(content.is_true().then(|| text_part(content.clone())));
        content = list(references);
    }
    let call_id = text_or_empty(result, "tool_use_id")?;
    messages.push(convert::tool_message(call_id, content));
    if !images.is_empty() {
        messages.push(message("user", list(images)));
    }
    Ok(())
}

/// Sets the reasoning effort and the response format.
fn set_output(chat: &mut Dict, request: &Dict, settings: &Settings) -> Outcome<()> {
    if let Some(config) = child(request, "output_config")? {
        if let Some(effort) = config.get("effort") {
            chat.set("reasoning_effort", effort.clone());
        }
        if let Some(schema) = child(config, "format")?.and_then(|format| filled(format, "schema")) {
            let kind = Value::from("json_schema");
            let named = dict([("name", kind.clone()), ("schema", schema.clone())]);
            let format = dict([("type", kind), ("json_schema", named.value())]);
            chat.set("response_format", format.value());
        }
    }
    let thinking = child(request, "thinking")?.and_then(|thinking| thinking.text("type"));
    if matches!(thinking, Some("disabled" | "between_tools")) {
        chat.set("reasoning_effort", settings.effort_when_disabled);
    }
    Ok(())
}

fn set_tools(chat: &mut Dict, request: &Dict, turns: &[&Dict]) -> Outcome<()> {
    if let Some(choice) = child(request, "tool_choice")? {
        let serial = filled(choice, "disable_parallel_tool_use").is_some();
        chat.set("parallel_tool_calls", !serial);
        let choice = match choice.text("type") {
            Some("any") => "required".into(),
            Some("tool") => {
                convert::function_tool(dict([("name", string(choice, "name")?)])).value()
            }
            _ => string(choice, "type")?,
        };
        chat.set("tool_choice", choice);
    }
    let declared = objects(request, "tools")?.into_iter().map(function);
    let mut functions = declared.collect::<Outcome<Vec<_>>>()?;
    let changes = tool_changes(turns)?;
    if !changes.is_empty() {
        functions = apply_tool_changes(functions, &changes)?;
    } else if request.get("tools").is_none() {
        return Ok(());
    }
    let tools = functions.into_iter().map(convert::function_tool);
    chat.set("tools", list(tools.collect()));
    Ok(())
}

fn function(tool: &Dict) -> Outcome<Dict> {
    if tool.text("type").is_some_and(|kind| kind != "custom") {
        return Err(Kind::BadRequest.with("vLLM takes no tool that Anthropic defines"));
    }
    let missing = || Kind::BadRequest.with("a tool has no input_schema");
    let mut schema = child(tool, "input_schema")?.ok_or_else(missing)?.clone();
    if !schema.has("type") {
        schema.set("type", "object");
    }
    let name = string(tool, "name")?;
    let mut function = dict([("name", name), ("parameters", schema.value())]);
    for key in ["description", "strict", "defer_loading"] {
        function.copy(tool, key);
    }
    Ok(function)
}

/// The blocks of system messages that add or remove a tool.
fn tool_changes<'v>(turns: &[&'v Dict]) -> Outcome<Vec<&'v Dict>> {
    let mut blocks = Vec::new();
    for turn in turns {
        if turn.text("role") == Some("system") && turn.text("content").is_none() {
            blocks.extend(objects(turn, "content")?);
        }
    }
    blocks.retain(|block| matches!(block.text("type"), Some("tool_addition" | "tool_removal")));
    Ok(blocks)
}

/// The template sees the tools in force at the conversation's end. Each keeps the place where its
/// name first came, even if it was removed meanwhile.
fn apply_tool_changes(declared: Vec<Dict>, changes: &[&Dict]) -> Outcome<Vec<Dict>> {
    let mut tools = ToolSet::default();
    for function in declared {
        tools.define(function)?;
    }
    for block in changes {
        let change = child(block, "tool")?.ok_or_else(|| unknown_block(block))?;
        if let Some(definition) = child(change, "definition")? {
            tools.define(function(definition)?)?;
            continue;
        }
        let place = tools.places.get(&string(change, "name")?);
        let place = *place.ok_or_else(|| Kind::BadRequest.with("a changed tool is undeclared"))?;
        let (function, in_force) = &mut tools.entries[place];
        *in_force = block.text("type") == Some("tool_addition");
        if *in_force {
            function.set("defer_loading", ());
        }
    }
    let kept = tools.entries.into_iter().filter(|(_, in_force)| *in_force);
    Ok(kept.map(|(function, _)| function).collect())
}

#[derive(Default)]
struct ToolSet {
    /// Each function, and whether it is in force.
    entries: Vec<(Dict, bool)>,
    places: HashMap<Value, usize>,
}

impl ToolSet {
    fn define(&mut self, function: Dict) -> Outcome<()> {
        let name = string(&function, "name")?;
        let place = *self.places.entry(name).or_insert(self.entries.len());
        match self.entries.get_mut(place) {
            Some(entry) => *entry = (function, true),
            None => self.entries.push((function, true)),
        }
        Ok(())
    }
}
