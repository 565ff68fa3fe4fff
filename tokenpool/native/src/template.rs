//! Compiles a chat template and runs it within limits.
//!
//! minijinja follows Jinja closely but not Python's operators, and lets a template nest values
//! without limit. Both are mended by rewriting instructions after compilation.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, Value};

use crate::python::invalid;
use crate::{filters, format};

const NAME: &str = "chat template";
/// The parser and the compiler recurse once for each operator in a chain and for each `elif`.
const MAX_TOKENS_PER_TAG: usize = 2000;
const MAX_ELIFS: usize = 500;

/// One unit of fuel is an instruction or 64 bytes of data, so fuel bounds time and memory.
/// The allowance grows with the request, as some templates are quadratic in the messages.
const BASE_FUEL: usize = 500_000;
const FUEL_PER_BODY_BYTE: usize = 16;
const MAX_FUEL: usize = 8_000_000;
const BASE_OUTPUT_BYTES: usize = 1 << 20;
const OUTPUT_PER_BODY_BYTE: usize = 16;

static ENVIRONMENT: LazyLock<Environment> = LazyLock::new(filters::environment);

/// The longest prompt that a request may be rendered into.
pub fn output_limit(body_bytes: usize) -> usize {
    BASE_OUTPUT_BYTES + OUTPUT_PER_BODY_BYTE * body_bytes
}

pub struct Template {
    /// Borrows from `source`, so it is declared, and dropped, first.
    instructions: Instructions<'static>,
    source: String,
    pub loops_over_content: bool,
    /// Only transformers knows such blocks; plain Jinja refuses them.
    pub has_generation_blocks: bool,
}

impl Template {
    pub fn compile(source: &str) -> Result<Template, Error> {
        let syntax = SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?;
        let has_generation_blocks = source.contains("endgeneration");
        let source = prepare(&source.replace("\r\n", "\n").replace('\r', "\n"), &syntax)?;
        // SAFETY: the string's bytes never move or change, and outlive the instructions.
        let text: &'static str = unsafe { &*std::ptr::from_ref(source.as_str()) };
        let tree = machinery::parse(text, NAME, syntax)?;
        let mut generator = CodeGenerator::new(NAME, text);
        generator.compile_stmt(&tree);
        Ok(Template {
            instructions: rewrite(&generator.finish().0),
            loops_over_content: format::loops_over_content(&tree),
            has_generation_blocks,
            source,
        })
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    pub fn render(&self, variables: Value, body_bytes: usize) -> Result<String, Error> {
        let mut env = ENVIRONMENT.clone();
        env.set_fuel(Some(
            MAX_FUEL.min(BASE_FUEL + FUEL_PER_BODY_BYTE * body_bytes) as u64,
        ));
        let mut text = String::with_capacity(body_bytes + 1024);
        machinery::eval(
            &env,
            &self.instructions,
            variables,
            &BTreeMap::new(),
            &mut machinery::make_string_output(&mut text),
            AutoEscape::None,
        )?;
        if text.len() > output_limit(body_bytes) {
            return Err(invalid("the output is too long"));
        }
        Ok(text)
    }
}

/// Refuses a source that would overflow the stack, and turns the `generation` blocks of
/// transformers, which only mark text, into plain scopes.
fn prepare(source: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    let mut out = String::with_capacity(source.len());
    let (mut copied, mut tokens_in_tag, mut elifs, mut starts_block) = (0, 0, 0, false);
    for token in machinery::tokenize(source, false, syntax.clone()) {
        let (token, span) = token?;
        tokens_in_tag += 1;
        match token {
            Token::BlockStart | Token::VariableStart => tokens_in_tag = 0,
            Token::Ident("elif") if starts_block => elifs += 1,
            Token::Ident(tag @ ("generation" | "endgeneration")) if starts_block => {
                out.push_str(&source[copied..span.start_offset as usize]);
                out.push_str(&tag.replace("generation", "with"));
                copied = span.end_offset as usize;
            }
            Token::String(_) => {
                out.push_str(&source[copied..span.start_offset as usize]);
                copied = span.end_offset as usize;
                respell_escapes(&mut out, &source[span.start_offset as usize..copied]);
            }
            _ => {}
        }
        starts_block = matches!(token, Token::BlockStart);
        if tokens_in_tag > MAX_TOKENS_PER_TAG || elifs > MAX_ELIFS {
            return Err(invalid(format!("too complex at line {}", span.start_line)));
        }
    }
    Ok(out + &source[copied..])
}

/// Copies a string literal, with the escapes that only Python knows spelt as minijinja reads them.
fn respell_escapes(out: &mut String, mut literal: &str) {
    while let Some((before, after)) = literal.split_once('\\') {
        out.push_str(before);
        let wide = after
            .strip_prefix('U')
            .and_then(|digits| char::from_u32(u32::from_str_radix(digits.get(..8)?, 16).ok()?));
        let mut rest = after.chars();
        match (wide, rest.next()) {
            (Some(c), _) => {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    out.push_str(&format!("\\u{unit:04x}"));
                }
                rest.nth(7);
            }
            (_, Some('a')) => out.push('\x07'),
            (_, Some('v')) => out.push('\x0b'),
            (_, Some('/')) => out.push_str("\\\\/"),
            (_, Some('\n') | None) => {}
            (_, Some(other)) => out.extend(['\\', other]),
        }
        literal = rest.as_str();
    }
    out.push_str(literal);
}

fn is_dict_method(name: &str) -> bool {
    matches!(name, "items" | "keys" | "values" | "get" | "copy")
}

/// Returns what runs in place of `instruction`, which follows `previous`.
fn replace<'s>(
    previous: Option<&Instruction<'s>>,
    instruction: &Instruction<'s>,
) -> Vec<Instruction<'s>> {
    use Instruction::*;
    // The id !0 keeps a filter out of the cache that the compiler numbered.
    let filter = |name, args| ApplyFilter(name, Some(args), !0);
    let same = instruction.clone();
    match (previous, instruction) {
        (_, Add) => vec![filter(filters::ADD, 2)],
        (_, StringConcat) => vec![filter(filters::CONCAT, 2)],
        (_, Rem) => vec![filter(filters::REMAINDER, 2)],
        (_, BuildList(Some(_)) | BuildTuple(Some(_)) | BuildMap(_) | CallFunction("dict", _)) => {
            vec![same, filter(filters::BOUNDED, 1)]
        }
        (_, ApplyFilter("batch" | "slice" | "zip" | "dictsort", ..)) => {
            vec![same, filter(filters::BOUNDED, 1)]
        }
        (_, SetAttr(_)) => vec![Swap, filter(filters::BOUNDED, 1), Swap, same],
        (_, ApplyFilter("select" | "reject" | "selectattr" | "rejectattr" | "map", ..)) => {
            vec![same, filter(filters::GENERATOR, 1)]
        }
        (_, GetAttr(name)) if is_dict_method(name) => {
            vec![LoadConst(Value::from(*name)), filter(filters::ATTRIBUTE, 2)]
        }
        (Some(LoadConst(key)), GetItem) if key.as_str().is_some_and(is_dict_method) => {
            vec![filter(filters::ITEM, 2)]
        }
        _ => vec![same],
    }
}

fn rewrite<'s>(old: &Instructions<'s>) -> Instructions<'s> {
    use Instruction::*;
    let mut new = Instructions::new(old.name(), old.source());
    // Where each old instruction, and the end, now lies.
    let mut moved = vec![0];
    for (position, instruction) in (0u32..).map_while(|at| Some((at, old.get(at)?))) {
        let previous = position.checked_sub(1).and_then(|at| old.get(at));
        let line = old.get_line(position).unwrap_or_default() as u16;
        let mut last = 0;
        for instruction in replace(previous, instruction) {
            last = new.add_with_line(instruction, line);
        }
        moved.push(last + 1);
    }
    let mut position = 0;
    while let Some(instruction) = new.get_mut(position) {
        if let Iterate(target)
        | Jump(target)
        | JumpIfFalse(target)
        | JumpIfFalseOrPop(target)
        | JumpIfTrueOrPop(target)
        | BuildMacro(_, target, _) = instruction
        {
            *target = moved[*target as usize];
        }
        position += 1;
    }
    new
}
