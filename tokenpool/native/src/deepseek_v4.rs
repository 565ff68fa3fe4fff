//! The prompt format of DeepSeek V4, which ships with no chat template.

use std::borrow::Cow;
use std::collections::HashMap;

use minijinja::Value;

use crate::builtin::list;
use crate::data::{Dict, List};
use crate::deepseek::{self, role, think_mark, ASSISTANT, BEGIN, END, END_THINK, USER};
use crate::{Kind, Outcome};

const TOOL_INSTRUCTIONS: [&str; 2] = [
    r###"## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

"###,
    "\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n",
];

const HIGH_EFFORT: &str = "Reasoning Effort: Absolute maximum with no shortcuts permitted.\nYou MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.\nExplicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.\n\n";
const MAX_EFFORT: &str = "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\nYou MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying cause rather than any surface symptom.\nDo not stop reasoning until you have independently verified the solution from multiple angles and are certain that no assumption remains unchecked and no error remains undiscovered.\n\n";

/// A message, or a run of user messages and tool results, which together make one user's turn.
#[derive(Default)]
struct Turn<'v> {
    role: &'v str,
    blocks: Vec<Block<'v>>,
    tools: &'v [Value],
    reasoning: &'v str,
    calls: &'v [Value],
    /// A quick instruction, such as `title`, that the next turn carries out.
    task: Option<&'v str>,
}

#[derive(Default)]
struct Block<'v> {
    text: Cow<'v, str>,
    /// For a tool's result, the place of its call among the assistant's calls.
    call: Option<usize>,
}

/// Asks for the text between a completion's prompt and its suffix.
pub fn write_fill_in(out: &mut String, prompt: &str, suffix: &str) {
    out.extend([
        "<｜fim▁begin｜>",
        prompt,
        "<｜fim▁hole｜>",
        suffix,
        "<｜fim▁end｜>",
    ]);
}

/// Renders messages whose content is a list of parts. The engine ignores `add_generation_prompt`
/// and `continue_final_message` for this format.
pub fn render(messages: &[Dict], variables: &Dict) -> Outcome<String> {
    let mut turns = turns(messages)?;
    attach_tools(&mut turns, list(variables, "tools")?);
    let effort = effort(variables);
    let thinking = effort.is_some();
    // With tools, earlier turns keep their reasoning.
    let keeps_history = turns.iter().any(|turn| !turn.tools.is_empty())
        || variables.has("drop_thinking")
            && !variables.get("drop_thinking").is_some_and(Value::is_true);
    if thinking && !keeps_history {
        drop_earlier_developers(&mut turns);
    }
    let last_user = last_user(&turns);

    let mut out = [BEGIN, effort.unwrap_or_default()].concat();
    for (at, turn) in turns.iter().enumerate() {
        let thinks = thinking && (keeps_history || Some(at) >= last_user);
        let answers_task = at > 0 && turns[at - 1].task.is_some();
        turn.write(&mut out, thinks && !answers_task)?;

        let next = turns.get(at + 1).map(|turn| turn.role);
        if !matches!(next, None | Some("assistant" | "latest_reminder")) {
            continue;
        }
        let invites = deepseek::is_user_role(turn.role)
            || turn.role == "system" && next != Some("latest_reminder");
        match turn.task {
            None if invites => out.extend([ASSISTANT, think_mark(thinks)]),
            None => {}
            Some("action") => out.extend([ASSISTANT, think_mark(thinking), "<｜action｜>"]),
            Some(task @ ("query" | "authority" | "domain" | "title" | "read_url")) => {
                out.extend(["<｜", task, "｜>"])
            }
            Some(_) => return Err(Kind::BadRequest.with("a message has an unknown task")),
        }
    }
    Ok(out)
}

/// Returns the words that open the prompt, or nothing if the model is not to think.
fn effort(variables: &Dict) -> Option<&'static str> {
    let is_chosen = variables.has("thinking") || variables.has("enable_thinking");
    if is_chosen && !deepseek::asks_to_think(variables) {
        return None;
    }
    match variables.text("reasoning_effort") {
        Some("none") => None,
        Some("minimal" | "low" | "medium") => Some(""),
        Some("max") => Some(MAX_EFFORT),
        _ => Some(HIGH_EFFORT),
    }
}

fn turns(messages: &[Dict]) -> Outcome<Vec<Turn<'_>>> {
    let mut turns: Vec<Turn> = Vec::with_capacity(messages.len() + 1);
    let mut call_places = HashMap::new();
    for message in messages {
        let calls = list(message, "tool_calls")?;
        if !calls.is_empty() {
            let ids = calls.iter().map(|call| Dict::of(call)?.text("id"));
            let places = ids.enumerate().filter_map(|(at, id)| Some((id?, at)));
            call_places = places.filter(|(id, _)| !id.is_empty()).collect();
        }
        let is_result = role(message) == "tool";
        let id = message.text("tool_call_id").unwrap_or_default();
        let block = Block {
            text: text(message),
            call: is_result.then(|| call_places.get(id).copied().unwrap_or(0)),
        };
        let role = if is_result { "user" } else { role(message) };
        match turns.last_mut() {
            Some(last)
                if role == "user" && last.role == role && (is_result || last.task.is_none()) =>
            {
                last.blocks.push(block)
            }
            _ => turns.push(Turn {
                role,
                blocks: vec![block],
                tools: list(message, "tools")?,
                reasoning: message.text("reasoning").unwrap_or_default(),
                calls,
                task: message.text("task").filter(|_| !is_result),
            }),
        }
    }
    turns.iter_mut().for_each(Turn::sort_results);
    Ok(turns)
}

fn text(message: &Dict) -> Cow<'_, str> {
    let Some(parts) = message.get("content").and_then(List::of) else {
        return message.text("content").unwrap_or_default().into();
    };
    let texts: Vec<&str> = (parts.iter().filter_map(Dict::of))
        .map(|part| part.text("text").unwrap_or("[Unsupported tool_reference]"))
        .collect();
    match texts[..] {
        [only] => only.into(),
        _ => texts.join("\n\n").into(),
    }
}

/// A request's tools follow its first system message, wherever that is.
fn attach_tools<'v>(turns: &mut Vec<Turn<'v>>, tools: &'v [Value]) {
    match turns.iter_mut().find(|turn| turn.role == "system") {
        _ if tools.is_empty() => {}
        Some(system) => system.tools = tools,
        None => turns.insert(
            0,
            Turn {
                role: "system",
                tools,
                ..Turn::default()
            },
        ),
    }
}

fn last_user(turns: &[Turn]) -> Option<usize> {
    (turns.iter()).rposition(|turn| deepseek::is_user_role(turn.role))
}

fn drop_earlier_developers(turns: &mut Vec<Turn>) {
    let current = turns.split_off(last_user(turns).unwrap_or(0));
    turns.retain(|turn| {
        matches!(
            turn.role,
            "system" | "user" | "assistant" | "latest_reminder"
        )
    });
    turns.extend(current);
}

impl Turn<'_> {
    /// Puts results in the order of their calls. A user's own text keeps its place.
    fn sort_results(&mut self) {
        let places: Vec<usize> = (0..self.blocks.len())
            .filter(|&at| self.blocks[at].call.is_some())
            .collect();
        let mut results: Vec<Block> = (places.iter())
            .map(|&at| std::mem::take(&mut self.blocks[at]))
            .collect();
        results.sort_by_key(|block| block.call);
        for (at, result) in places.into_iter().zip(results) {
            self.blocks[at] = result;
        }
    }

    fn write(&self, out: &mut String, thinks: bool) -> Outcome<()> {
        match self.role {
            "user" | "developer" => out.push_str(USER),
            "latest_reminder" => out.push_str("<｜latest_reminder｜>"),
            "assistant" if thinks => out.extend([self.reasoning, END_THINK]),
            "assistant" | "system" => {}
            _ => return Err(Kind::BadRequest.with("a message has an unknown role")),
        }
        for (at, block) in self.blocks.iter().enumerate() {
            if at > 0 {
                out.push_str("\n\n");
            }
            match block.call {
                Some(_) => out.extend(["<tool_result>", &block.text, "</tool_result>"]),
                None => out.push_str(&block.text),
            }
        }
        deepseek::write_tools(out, self.tools, TOOL_INSTRUCTIONS)?;
        deepseek::write_calls(out, self.calls, "tool_calls")?;
        if self.role == "assistant" {
            out.push_str(END);
        }
        Ok(())
    }
}
