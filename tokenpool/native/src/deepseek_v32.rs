//! The prompt format of DeepSeek V3.2, which ships with no chat template.

use minijinja::Value;

use crate::builtin::list;
use crate::data::Dict;
use crate::deepseek::{self, role, think_mark, ASSISTANT, BEGIN, END, END_THINK, USER};
use crate::{Kind, Outcome};

const TOOL_INSTRUCTIONS: [&str; 2] = [
    r###"## Tools
You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>
String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types (numbers, booleans, arrays, objects).
If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. Here is an example:
<｜DSML｜function_calls>
...
</｜DSML｜function_calls>
<function_results>
...
</function_results>
<think>...thinking about results</think>
Here are the functions available in JSONSchema format:
<functions>
"###,
    "</functions>\n",
];

/// Renders messages whose content is one string. `continues` leaves the last one open.
pub fn render(messages: &[Dict], variables: &Dict, continues: bool) -> Outcome<String> {
    let last = messages.len() - 1;
    if continues && role(&messages[last]) != "assistant" {
        return Err(Kind::BadRequest.with("only an assistant's message can be continued"));
    }
    let thinking = deepseek::asks_to_think(variables);
    let generates = (variables.get("add_generation_prompt")).is_some_and(Value::is_true);
    let last_user = (messages.iter()).rposition(|message| deepseek::is_user_role(role(message)));

    let mut out = String::from(BEGIN);
    deepseek::write_tools(&mut out, list(variables, "tools")?, TOOL_INSTRUCTIONS)?;
    // Where the latest assistant's message is, and how many calls it made.
    let (mut caller, mut calls) = (0, 0);
    for (at, message) in messages.iter().enumerate() {
        // Only the turn in progress keeps its reasoning.
        let thinks = thinking && Some(at) >= last_user;
        let content = message.text("content").unwrap_or_default();
        match role(message) {
            "system" => out.push_str(content),
            role @ ("user" | "developer") => {
                out.push_str(USER);
                if role == "developer" {
                    deepseek::write_tools(&mut out, list(message, "tools")?, TOOL_INSTRUCTIONS)?;
                    out.push_str("\n\n# The user's message is: ");
                }
                out.push_str(content);
                if at < last || generates {
                    out.extend([ASSISTANT, think_mark(thinks)]);
                }
            }
            "assistant" => {
                (caller, calls) = (at, list(message, "tool_calls")?.len());
                write_assistant(&mut out, message, thinks, continues && at == last)?;
                if at == last && generates {
                    out.extend([ASSISTANT, think_mark(thinking)]);
                }
            }
            "tool" => write_result(&mut out, content, at - caller, calls, thinks)?,
            _ => return Err(Kind::BadRequest.with("a message has an unknown role")),
        }
    }
    Ok(out)
}

fn write_assistant(out: &mut String, message: &Dict, thinks: bool, open: bool) -> Outcome<()> {
    let content = message.text("content").unwrap_or_default();
    let calls = list(message, "tool_calls")?;
    if thinks {
        out.push_str(message.text("reasoning").unwrap_or_default());
        let still_thinking = open && content.is_empty() && calls.is_empty();
        if !still_thinking {
            out.push_str(END_THINK);
        }
    }
    out.push_str(content);
    deepseek::write_calls(out, calls, "function_calls")?;
    if !open {
        out.push_str(END);
    }
    Ok(())
}

/// Writes the result of call `number`, counted from one, of `calls`.
fn write_result(
    out: &mut String,
    content: &str,
    number: usize,
    calls: usize,
    thinks: bool,
) -> Outcome<()> {
    if !(1..=calls).contains(&number) {
        return Err(Kind::BadRequest.with("a tool's result answers no call"));
    }
    if number == 1 {
        out.push_str("\n\n<function_results>");
    }
    out.extend(["\n<result>", content, "</result>"]);
    if number == calls {
        out.extend(["\n</function_results>\n\n", think_mark(thinks)]);
    }
    Ok(())
}
