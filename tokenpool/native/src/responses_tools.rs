//! The functions that vLLM 0.35 shows a model for the tools of a Responses request.

use std::collections::{HashMap, HashSet};

use minijinja::Value;

use crate::convert::{self, child, dict, join, list, objects, string};
use crate::data::Dict;
use crate::{json, Kind, Outcome};

/// The one argument of the function that stands for a custom tool.
pub const CUSTOM_INPUT: &str = "input";
pub const SEARCH_TOOL: &str = "tool_search";
/// A namespace's name is copied into that of each of its tools.
const MAX_NAMESPACE_BYTES: usize = 256;

// These reach the prompt, so their words and the order of their keys are the engine's.
const CUSTOM_PARAMETERS: &str = r#"{"type": "object", "properties": {"input": {"type": "string",
    "description": "The freeform text payload for this tool."}},
    "required": ["input"], "additionalProperties": false}"#;
const SEARCH_DESCRIPTION: &str =
    "Search for tools that are not loaded yet and load the matching ones.";
const SEARCH_PARAMETERS: &str = r#"{"type": "object", "properties": {"query": {"type": "string",
    "description": "What to search the available tools for."}}, "required": ["query"]}"#;

pub fn called_name(namespace: Option<&Value>, name: Value) -> Value {
    match namespace {
        Some(namespace) => join(&[namespace.clone(), name], "__"),
        None => name,
    }
}

/// Tools in order, among which a later definition replaces an earlier one in its place.
#[derive(Default)]
struct Tools<'v> {
    /// Each tool, and a namespace's members.
    entries: Vec<(&'v Dict, Tools<'v>)>,
    /// Where each type and name first came.
    places: HashMap<(Option<&'v str>, &'v str), usize>,
}

impl<'v> Tools<'v> {
    fn add(&mut self, tool: &'v Dict, replace: bool) -> Outcome<()> {
        let end = self.entries.len();
        let key = tool.text("name").map(|name| (tool.text("type"), name));
        let first = key.map_or(end, |key| *self.places.entry(key).or_insert(end));
        let place = if replace { first } else { end };
        if place == end {
            self.entries.push((tool, Tools::default()));
        }
        let (definition, members) = &mut self.entries[place];
        *definition = tool;
        if tool.text("type") == Some("namespace") {
            for member in objects(tool, "tools")? {
                members.add(member, replace)?;
            }
        }
        Ok(())
    }

    fn finish(self) -> Vec<Dict> {
        let entries = self.entries.into_iter().map(|(tool, members)| {
            let mut tool = tool.clone();
            if !members.entries.is_empty() {
                tool.set("tools", list(members.finish()));
            }
            tool
        });
        entries.collect()
    }
}

/// The request's tools, with those of its `additional_tools` items.
pub fn declared(request: &Dict, additions: &[&Dict]) -> Outcome<Vec<Dict>> {
    let mut tools = Tools::default();
    for tool in objects(request, "tools")? {
        tools.add(tool, false)?;
    }
    for item in additions {
        for tool in objects(item, "tools")? {
            tools.add(tool, true)?;
        }
    }
    Ok(tools.finish())
}

/// Built-in tools have no function: a template is never shown them.
pub fn functions<'v>(tools: impl Iterator<Item = &'v Dict>) -> Outcome<Vec<Dict>> {
    let mut functions = Vec::new();
    for tool in tools {
        match tool.text("type") {
            Some("function") => functions.push(tool.clone()),
            Some("custom") => functions.push(custom_function(tool)?),
            Some("tool_search") if tool.text("execution") == Some("client") => {
                functions.push(search_function(tool)?)
            }
            Some("namespace") if tool.text("name").map_or(0, str::len) > MAX_NAMESPACE_BYTES => {
                return Err(Kind::Unsupported.with("a namespace's name is too long"))
            }
            Some("namespace") => {
                for member in objects(tool, "tools")? {
                    if member.text("type") == Some("function") {
                        let name = called_name(tool.get("name"), string(member, "name")?);
                        let mut function = member.clone();
                        function.set("name", name);
                        functions.push(function);
                    }
                }
            }
            _ => {}
        }
    }
    Ok(functions)
}

fn custom_function(tool: &Dict) -> Outcome<Dict> {
    if child(tool, "format")?.and_then(|format| format.text("type")) == Some("grammar") {
        return Err(Kind::BadRequest.with("vLLM takes no custom tool with a grammar"));
    }
    let mut function = dict([
        ("name", string(tool, "name")?),
        ("parameters", json::parse(CUSTOM_PARAMETERS)?),
    ]);
    function.copy(tool, "description");
    Ok(function)
}

fn search_function(tool: &Dict) -> Outcome<Dict> {
    let mut function = dict([
        ("name", SEARCH_TOOL.into()),
        ("description", SEARCH_DESCRIPTION.into()),
        ("parameters", json::parse(SEARCH_PARAMETERS)?),
    ]);
    function.merge(tool, |key, value| {
        matches!(key, "description" | "parameters") && value.is_true()
    });
    Ok(function)
}

/// The content of a search's tool message: references if the template can expand them all, and
/// otherwise a line of JSON for each function.
pub fn search_result(found: &[&Dict], expandable: &HashSet<Value>) -> Outcome<Value> {
    let loadable = |tool: &&Dict| tool.text("type") != Some("tool_search");
    let functions = functions(found.iter().copied().filter(loadable))?;
    let names = functions.iter().map(|function| string(function, "name"));
    let names = names.collect::<Outcome<Vec<_>>>()?;
    if !names.is_empty() && names.iter().all(|name| expandable.contains(name)) {
        let references = names.into_iter().map(convert::tool_reference);
        return Ok(list(references.collect()));
    }
    let lines = functions.iter().map(schema_line);
    Ok(join(&lines.collect::<Outcome<Vec<_>>>()?, "\n"))
}

/// The keys come in the order of the OpenAI SDK's model of a function, and then any others.
fn schema_line(function: &Dict) -> Outcome<Value> {
    if function.get("async").is_some() {
        return Err(Kind::Unsupported.with("a loaded tool's text depends on the engine's SDK"));
    }
    let mut schema = Dict::default();
    schema.copy(function, "name");
    schema.copy(function, "parameters");
    schema.set("type", "function");
    for key in ["allowed_callers", "description", "output_schema"] {
        schema.copy(function, key);
    }
    schema.merge(function, |key, value| {
        !value.is_none() && !matches!(key, "strict" | "defer_loading")
    });
    convert::dumps(&schema.value(), false)
}
