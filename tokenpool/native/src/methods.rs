//! Python's string and dictionary methods, where minijinja-contrib lacks them or differs.

use minijinja::formatting::{self, FormatStyle};
use minijinja::value::{from_args, Kwargs, Tuple, ValueKind};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use crate::data::{self, List};
use crate::python::{self, invalid, is_space, BYTES_PER_FUEL};

pub fn call(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let Some(text) = value.as_str() else {
        return match (value.kind(), name) {
            (ValueKind::Map | ValueKind::Seq | ValueKind::Iterable, "copy") => {
                data::bounded(state, value)
            }
            (ValueKind::Seq | ValueKind::Iterable, "index") => {
                let (wanted,): (&Value,) = from_args(args)?;
                state.consume_fuel(value.len().unwrap_or_default() as u64)?;
                let position = value.try_iter()?.position(|item| item == *wanted);
                position
                    .map(Value::from)
                    .ok_or_else(|| invalid("not in the list"))
            }
            _ => pycompat::unknown_method_callback(state, value, name, args),
        };
    };
    match name {
        "strip" | "lstrip" | "rstrip" => {
            let (chars,) = from_args(args)?;
            Ok(strip(
                value,
                text,
                chars,
                name != "rstrip",
                name != "lstrip",
            ))
        }
        "split" | "rsplit" => {
            let (separator, limit, kwargs): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
            let separator = separator.or(kwargs.get("sep")?);
            let limit = limit.or(kwargs.get("maxsplit")?).unwrap_or(-1);
            let pieces = usize::try_from(limit).map_or(usize::MAX, |limit| limit + 1);
            list(state, split(text, separator, pieces, name == "rsplit")?)
        }
        "splitlines" => {
            let (keep_ends, kwargs): (Option<bool>, Kwargs) = from_args(args)?;
            let keep_ends = keep_ends.or(kwargs.get("keepends")?).unwrap_or(false);
            list(state, lines(text, keep_ends))
        }
        "partition" | "rpartition" => {
            let (separator,): (&str,) = from_args(args)?;
            let (found, missing) = match name {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            let parts = found.map_or(missing, |(before, after)| [before, separator, after]);
            Ok(Value::from(Tuple::from(parts.map(Value::from))))
        }
        "removeprefix" | "removesuffix" => {
            let (affix,): (&str,) = from_args(args)?;
            let rest = match name {
                "removeprefix" => text.strip_prefix(affix),
                _ => text.strip_suffix(affix),
            };
            Ok(rest.map_or_else(|| value.clone(), Value::from))
        }
        "find" | "rfind" | "index" | "rindex" => find(text, name, args),
        "format" => format(state, FormatStyle::StrFormat, text, args),
        "title" => Ok(Value::from(title(text))),
        "ljust" | "rjust" | "center" | "zfill" => pad(state, text, name, args),
        _ => pycompat::unknown_method_callback(state, value, name, args),
    }
}

/// Formats, after paying for the most that the pattern could produce: minijinja allocates
/// whatever width a field asks for.
pub fn format(
    state: &State,
    style: FormatStyle,
    pattern: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let mut longest = 0;
    for arg in args {
        longest = longest.max(python::str(state, arg)?.len());
    }
    for field in pattern.split(['%', '{']).skip(1) {
        let field = match style {
            FormatStyle::Printf => field
                .split_once(')')
                .filter(|_| field.starts_with('('))
                .map_or(field, |(_, rest)| rest)
                .split(char::is_alphabetic)
                .next(),
            _ => field.split('}').next(),
        };
        let field = field.unwrap_or_default();
        if field.contains('*') && !field.contains(['<', '>', '^']) {
            return Err(invalid("a format's width must be written out"));
        }
        for digits in field
            .split(|c: char| !c.is_ascii_digit())
            .filter(|digits| !digits.is_empty())
        {
            state.consume_fuel(digits.parse::<u32>().unwrap_or(u32::MAX).into())?;
        }
        state.consume_fuel(1 + (longest / BYTES_PER_FUEL) as u64)?;
    }
    formatting::format(style, pattern, args).map(Value::from)
}

fn list(state: &State, pieces: Vec<&str>) -> Result<Value, Error> {
    state.consume_fuel(pieces.len() as u64)?;
    Ok(List::value(pieces.into_iter().map(Value::from).collect()))
}

/// Strips `text`, the string in `value`, which is shared if nothing changes.
pub fn strip(value: &Value, text: &str, chars: Option<&str>, start: bool, end: bool) -> Value {
    let unwanted = |c: char| chars.map_or(is_space(c), |chars| chars.contains(c));
    let rest = if start {
        text.trim_start_matches(unwanted)
    } else {
        text
    };
    let rest = if end {
        rest.trim_end_matches(unwanted)
    } else {
        rest
    };
    if value
        .as_str()
        .is_some_and(|whole| whole.len() == rest.len())
    {
        return value.clone();
    }
    Value::from(rest)
}

fn split<'a>(
    text: &'a str,
    separator: Option<&str>,
    limit: usize,
    from_end: bool,
) -> Result<Vec<&'a str>, Error> {
    let mut pieces: Vec<&str> = match separator {
        Some("") => return Err(invalid("empty separator")),
        Some(separator) if from_end => text.rsplitn(limit, separator).collect(),
        Some(separator) => {
            // Templates split whole messages at rare markers, which memmem finds much faster.
            let mut pieces = Vec::new();
            let mut start = 0;
            for at in memchr::memmem::find_iter(text.as_bytes(), separator).take(limit - 1) {
                pieces.push(&text[start..at]);
                start = at + separator.len();
            }
            pieces.push(&text[start..]);
            pieces
        }
        None => words(text, limit, from_end),
    };
    if from_end {
        pieces.reverse();
    }
    Ok(pieces)
}

fn words(mut rest: &str, limit: usize, from_end: bool) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        let next = if from_end {
            rest = rest.trim_end_matches(is_space);
            rest.rsplit_once(is_space).map(|(rest, word)| (word, rest))
        } else {
            rest = rest.trim_start_matches(is_space);
            rest.split_once(is_space)
        };
        match next {
            Some((word, others)) if words.len() + 1 < limit => {
                words.push(word);
                rest = others;
            }
            _ => break,
        }
    }
    words.extend(Some(rest).filter(|rest| !rest.is_empty()));
    words
}

pub fn lines(mut rest: &str, keep_ends: bool) -> Vec<&str> {
    let is_break =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while let Some((at, found)) = rest.match_indices(is_break).next() {
        let end = at
            + if rest[at..].starts_with("\r\n") {
                2
            } else {
                found.len()
            };
        lines.push(&rest[..if keep_ends { end } else { at }]);
        rest = &rest[end..];
    }
    lines.extend(Some(rest).filter(|rest| !rest.is_empty()));
    lines
}

fn find(text: &str, name: &str, args: &[Value]) -> Result<Value, Error> {
    let (wanted, start, end): (&str, Option<i64>, Option<i64>) = from_args(args)?;
    let offset = |position: i64| {
        let from_start = match position {
            ..0 => (text.chars().count() as i64 + position).max(0),
            _ => position,
        };
        (text.char_indices().nth(from_start as usize)).map_or(text.len(), |(at, _)| at)
    };
    let start = start.map_or(0, offset);
    let window = text.get(start..end.map_or(text.len(), offset));
    let found = window.and_then(|window| match name {
        "find" | "index" => window.find(wanted),
        _ => window.rfind(wanted),
    });
    match found {
        Some(at) => Ok(Value::from(text[..start + at].chars().count())),
        None if name.ends_with("find") => Ok(Value::from(-1)),
        None => Err(invalid("substring not found")),
    }
}

fn title(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut in_word = false;
    for c in text.chars() {
        if in_word {
            out.extend(c.to_lowercase());
        } else {
            out.extend(c.to_uppercase());
        }
        in_word = c.is_lowercase() || c.is_uppercase();
    }
    out
}

pub fn pad(state: &State, text: &str, name: &str, args: &[Value]) -> Result<Value, Error> {
    let (width, fill): (usize, Option<char>) = from_args(args)?;
    let missing = width.saturating_sub(text.chars().count());
    state.consume_fuel(missing as u64)?;
    let left = match name {
        "ljust" => 0,
        "center" => missing / 2 + (missing & width & 1),
        _ => missing,
    };
    let zeros = name == "zfill";
    let (sign, text) = text.split_at(usize::from(zeros && text.starts_with(['+', '-'])));
    let fill = fill.unwrap_or(if zeros { '0' } else { ' ' }).to_string();
    let (before, after) = (fill.repeat(left), fill.repeat(missing - left));
    Ok(Value::from([sign, &before, text, &after].concat()))
}
