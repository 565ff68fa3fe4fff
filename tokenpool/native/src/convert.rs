//! What the conversions of the Messages and Responses APIs to chat have in common.

use minijinja::Value;

use crate::data::{Dict, List};
use crate::messages::{array, object};
use crate::python::Style;
use crate::{Kind, Outcome};

pub fn dict<const N: usize>(entries: [(&str, Value); N]) -> Dict {
    let mut dict = Dict::default();
    for (key, value) in entries {
        dict.set(key, value);
    }
    dict
}

pub fn list(dicts: Vec<Dict>) -> Value {
    List::value(dicts.into_iter().map(Dict::value).collect())
}

/// The objects in the array under `key`, which may be absent.
pub fn objects<'v>(parent: &'v Dict, key: &str) -> Outcome<Vec<&'v Dict>> {
    let Some(items) = parent.get(key) else {
        return Ok(Vec::new());
    };
    let what = format!("each of {key}");
    let items = array(items, key)?.iter();
    items.map(|item| object(item, &what)).collect()
}

/// The object under `key`, which may be absent.
pub fn child<'v>(parent: &'v Dict, key: &str) -> Outcome<Option<&'v Dict>> {
    parent.get(key).map(|value| object(value, key)).transpose()
}

/// The string under `key`, as a value that shares its bytes.
pub fn string(parent: &Dict, key: &str) -> Outcome<Value> {
    let text = parent.get(key).filter(|value| value.as_str().is_some());
    (text.cloned()).ok_or_else(|| Kind::BadRequest.with(format!("{key} must be a string")))
}

/// The value under `key`, unless Python takes it for false.
pub fn filled<'v>(parent: &'v Dict, key: &str) -> Option<&'v Value> {
    parent.get(key).filter(|value| value.is_true())
}

/// Joins strings, and copies no bytes if there is only one.
pub fn join(texts: &[Value], separator: &str) -> Value {
    if let [only] = texts {
        return only.clone();
    }
    let texts: Vec<&str> = texts.iter().filter_map(Value::as_str).collect();
    Value::from(texts.join(separator))
}

pub fn message(role: &str, content: Value) -> Dict {
    dict([("role", role.into()), ("content", content)])
}

pub fn tool_message(call_id: Value, content: Value) -> Dict {
    let mut result = message("tool", content);
    result.set("tool_call_id", call_id);
    result
}

pub fn tool_call(id: Value, name: Value, arguments: Value) -> Dict {
    let function = dict([("name", name), ("arguments", arguments)]);
    dict([
        ("id", id),
        ("function", function.value()),
        ("type", "function".into()),
    ])
}

pub fn function_tool(function: Dict) -> Dict {
    dict([("type", "function".into()), ("function", function.value())])
}

pub fn tool_reference(name: Value) -> Dict {
    dict([("type", "tool_reference".into()), ("name", name)])
}

/// Python's `json.dumps`.
pub fn dumps(value: &Value, ensure_ascii: bool) -> Outcome<Value> {
    let style = Style {
        json: true,
        ensure_ascii,
        ..Style::REPR
    };
    print(&style, value)
}

/// Python's `repr`.
pub fn repr(value: &Value) -> Outcome<Value> {
    print(&Style::REPR, value)
}

/// Needs no fuel: the values come from a body, whose size and depth are bounded.
fn print(style: &Style, value: &Value) -> Outcome<Value> {
    let text = style.print_paying(None, value);
    text.map(Value::from)
        .map_err(|cause| Kind::Unsupported.with(cause))
}
