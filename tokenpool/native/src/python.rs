//! Values printed as Python prints them: `str`, `repr` and `json.dumps`.

use std::borrow::Cow;
use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};

use crate::{Kind, Outcome};

const MAX_DEPTH: usize = 400;
/// Fuel pays for this many bytes a unit.
pub const BYTES_PER_FUEL: usize = 64;

pub fn invalid(message: impl Into<Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

pub fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

pub fn str<'v>(state: &State, value: &'v Value) -> Result<Cow<'v, str>, Error> {
    match value.as_str() {
        Some(text) => Ok(Cow::Borrowed(text)),
        None if value.is_undefined() => Ok(Cow::Borrowed("")),
        None => Style::REPR.print(state, value).map(Cow::Owned),
    }
}

/// Python's `json.dumps` with `ensure_ascii=False`, for a part of a request.
pub fn dumps(value: &Value) -> Outcome<String> {
    let style = Style {
        json: true,
        ..Style::REPR
    };
    (style.print_paying(None, value)).map_err(|cause| Kind::Template.with(cause))
}

/// Python's `str`, for a part of a request.
pub fn show(value: &Value) -> Outcome<String> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        None => (Style::REPR.print_paying(None, value)).map_err(|cause| Kind::Template.with(cause)),
    }
}

/// How containers and scalars are written.
pub struct Style<'a> {
    pub json: bool,
    pub ensure_ascii: bool,
    pub sort_keys: bool,
    pub indent: Option<&'a str>,
    pub item_separator: &'a str,
    pub key_separator: &'a str,
}

impl Style<'_> {
    pub const REPR: Style<'static> = Style {
        json: false,
        ensure_ascii: false,
        sort_keys: false,
        indent: None,
        item_separator: ", ",
        key_separator: ": ",
    };

    pub fn print(&self, state: &State, value: &Value) -> Result<String, Error> {
        self.print_paying(Some(state), value)
    }

    pub fn print_paying(&self, state: Option<&State>, value: &Value) -> Result<String, Error> {
        let mut printer = Printer {
            style: self,
            state,
            out: String::new(),
            paid: 0,
        };
        printer.value(value, 0)?;
        Ok(printer.out)
    }
}

struct Printer<'a, 'template, 'env> {
    style: &'a Style<'a>,
    /// The template that pays in fuel, if it is one that prints.
    state: Option<&'a State<'template, 'env>>,
    out: String,
    /// The bytes of `out` that fuel has been taken for.
    paid: usize,
}

impl Printer<'_, '_, '_> {
    fn pay(&mut self) -> Result<(), Error> {
        let fuel = (self.out.len() - self.paid) / BYTES_PER_FUEL;
        self.paid += fuel * BYTES_PER_FUEL;
        (self.state).map_or(Ok(()), |state| state.consume_fuel(1 + fuel as u64))
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.pay()?;
        if depth > MAX_DEPTH {
            return Err(invalid("a value is too deep to print"));
        }
        let json = self.style.json;
        let out = &mut self.out;
        match value.kind() {
            ValueKind::String if json => json_string(out, text(value), self.style.ensure_ascii),
            ValueKind::String => repr_string(out, text(value)),
            ValueKind::None if json => out.push_str("null"),
            ValueKind::Bool if json => out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if !value.is_integer() => float(out, value.clone().try_into()?, json),
            ValueKind::None | ValueKind::Bool | ValueKind::Number => write!(out, "{value}")?,
            ValueKind::Undefined if !json => out.push_str("Undefined"),
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => {
                self.container(value, depth)?
            }
            kind => return Err(invalid(format!("a value of kind {kind} can't be printed"))),
        }
        Ok(())
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let is_tuple = value.is_tuple() && !self.style.json;
        let (open, close) = match (is_map, is_tuple) {
            (true, _) => ('{', '}'),
            (_, true) => ('(', ')'),
            _ => ('[', ']'),
        };
        let mut items = value.try_iter()?.checked().collect::<Result<Vec<_>, _>>()?;
        if is_map && self.style.sort_keys {
            items.sort();
        }
        self.out.push(open);
        for (position, item) in items.iter().enumerate() {
            if position > 0 {
                self.out.push_str(self.style.item_separator);
            }
            self.new_line(depth + 1)?;
            if is_map {
                self.key(item, depth)?;
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if is_tuple && items.len() == 1 {
            self.out.push(',');
        }
        if !items.is_empty() {
            self.new_line(depth)?;
        }
        self.out.push(close);
        Ok(())
    }

    fn key(&mut self, key: &Value, depth: usize) -> Result<(), Error> {
        let quote = if self.style.json && key.as_str().is_none() {
            "\""
        } else {
            ""
        };
        self.out.push_str(quote);
        self.value(key, depth + 1)?;
        self.out.push_str(quote);
        self.out.push_str(self.style.key_separator);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        if let Some(indent) = self.style.indent {
            self.out.push('\n');
            for _ in 0..depth {
                self.out.push_str(indent);
                self.pay()?;
            }
        }
        Ok(())
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn float(out: &mut String, number: f64, json: bool) {
    if !number.is_finite() {
        if number < 0.0 {
            out.push('-');
        }
        out.push_str(match (number.is_nan(), json) {
            (true, true) => "NaN",
            (true, false) => "nan",
            (false, true) => "Infinity",
            (false, false) => "inf",
        });
        return;
    }
    // Rust's debug form changes to exponents where Python does, but writes them shorter.
    let digits = format!("{number:?}");
    match digits.split_once('e').map(|(m, e)| (m, e.parse::<i32>())) {
        Some((mantissa, Ok(exponent))) => out.push_str(&format!("{mantissa}e{exponent:+03}")),
        _ => out.push_str(&digits),
    }
}

fn json_string(out: &mut String, mut text: &str, ensure_ascii: bool) {
    let is_special = |b: u8| b < 0x20 || b == b'"' || b == b'\\' || (ensure_ascii && b > 0x7e);
    out.reserve(text.len() + 2);
    out.push('"');
    while let Some(position) = text.bytes().position(is_special) {
        out.push_str(&text[..position]);
        let mut rest = text[position..].chars();
        match rest.next().unwrap_or_default() {
            '"' => out.push_str("\\\""),
            '\\' => out.push_str("\\\\"),
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            '\x08' => out.push_str("\\b"),
            '\x0c' => out.push_str("\\f"),
            c => {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    out.push_str(&format!("\\u{unit:04x}"));
                }
            }
        }
        text = rest.as_str();
    }
    out.push_str(text);
    out.push('"');
}

fn repr_string(out: &mut String, text: &str) {
    let quote = if text.contains('\'') && !text.contains('"') {
        '"'
    } else {
        '\''
    };
    out.push(quote);
    for c in text.chars() {
        match c {
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            c if c == quote || c == '\\' => out.extend(['\\', c]),
            c if is_printable(c) => out.push(c),
            '\0'..='\u{ff}' => out.push_str(&format!("\\x{:02x}", c as u32)),
            '\u{100}'..='\u{ffff}' => out.push_str(&format!("\\u{:04x}", c as u32)),
            c => out.push_str(&format!("\\U{:08x}", c as u32)),
        }
    }
    out.push(quote);
}

/// Rust and Python agree on what is printable. Rust also escapes a combining mark, but only at
/// the start of a string, hence the letter in front.
fn is_printable(c: char) -> bool {
    if c.is_ascii() {
        return !c.is_ascii_control();
    }
    String::from_iter(['a', c]).escape_debug().count() == 2
}
