//! What DeepSeek's prompt formats share: their marks, and tool calls in the markup called DSML.
//!
//! The models were trained on these strings, so each must stay exact to the byte.

use minijinja::Value;

use crate::builtin::function;
use crate::data::Dict;
use crate::{python, Outcome};

pub const BEGIN: &str = "<｜begin▁of▁sentence｜>";
pub const END: &str = "<｜end▁of▁sentence｜>";
pub const USER: &str = "<｜User｜>";
pub const ASSISTANT: &str = "<｜Assistant｜>";
pub const END_THINK: &str = "</think>";

/// Opens an assistant's turn: with its reasoning, or with the end of none.
pub fn think_mark(thinks: bool) -> &'static str {
    if thinks {
        "<think>"
    } else {
        END_THINK
    }
}

pub fn asks_to_think(variables: &Dict) -> bool {
    let is_true = |key| variables.get(key).is_some_and(Value::is_true);
    is_true("thinking") || is_true("enable_thinking")
}

pub fn role(message: &Dict) -> &str {
    message.text("role").unwrap_or_default()
}

/// A developer's message is a user's turn with other wording.
pub fn is_user_role(role: &str) -> bool {
    matches!(role, "user" | "developer")
}

/// Writes each tool's function as a line of JSON, between the two halves of the instructions.
pub fn write_tools(out: &mut String, tools: &[Value], [before, after]: [&str; 2]) -> Outcome<()> {
    if tools.is_empty() {
        return Ok(());
    }
    out.extend(["\n\n", before]);
    for tool in tools {
        // Validation puts the declared keys first, also in a developer message's own tools.
        let (given, mut ordered) = (function(tool)?, Dict::default());
        for declared in ["name", "description", "parameters", "strict"] {
            ordered.merge(given, |key, _| key == declared);
        }
        ordered.merge(given, |_, _| true);
        out.extend([&python::dumps(&ordered.value())?, "\n"]);
    }
    out.push_str(after);
    Ok(())
}

/// Writes an assistant's tool calls inside an element named `block`.
pub fn write_calls(out: &mut String, calls: &[Value], block: &str) -> Outcome<()> {
    if calls.is_empty() {
        return Ok(());
    }
    out.extend(["\n\n<｜DSML｜", block, ">\n"]);
    for call in calls {
        let function = function(call)?;
        let name = function.text("name").unwrap_or_default();
        out.extend(["<｜DSML｜invoke name=\"", name, "\">\n"]);
        let arguments = function.get("arguments").and_then(Dict::of);
        for (at, (key, value)) in arguments.into_iter().flat_map(Dict::iter).enumerate() {
            if at > 0 {
                out.push('\n');
            }
            out.extend(["<｜DSML｜parameter name=\"", key, "\" string=\""]);
            match value.as_str() {
                Some(text) => out.extend(["true\">", text]),
                None => out.extend(["false\">", &python::dumps(value)?]),
            }
            out.push_str("</｜DSML｜parameter>");
        }
        out.push_str("\n</｜DSML｜invoke>\n");
    }
    out.extend(["</｜DSML｜", block, ">"]);
    Ok(())
}
