//! The environment that transformers gives a chat template, rebuilt on minijinja.

use std::ffi::CString;
use std::sync::Arc;

use minijinja::formatting::FormatStyle;
use minijinja::value::{
    from_args, Enumerator, Kwargs, Object, ObjectRepr, Rest, Tuple, ValueKind, ValueOrKwargs,
};
use minijinja::{Environment, Error, State, Value};
use minijinja_contrib::globals;

use crate::data::{self, Dict, List};
use crate::methods;
use crate::python::{self, invalid, Style, BYTES_PER_FUEL};

// Filters that stand in for instructions. No template can spell these names.
pub const ADD: &str = "<add>";
pub const CONCAT: &str = "<concat>";
pub const REMAINDER: &str = "<remainder>";
pub const BOUNDED: &str = "<bounded>";
pub const GENERATOR: &str = "<generator>";
pub const ATTRIBUTE: &str = "<attribute>";
pub const ITEM: &str = "<item>";

pub fn environment() -> Environment<'static> {
    let mut env = Environment::new();
    env.set_unknown_method_callback(methods::call);
    env.set_formatter(|out, state, value| Ok(out.write_str(&python::str(state, value)?)?));

    env.add_filter(ADD, add);
    env.add_filter(CONCAT, concat);
    env.add_filter(REMAINDER, remainder);
    env.add_filter(BOUNDED, |state: &State, value: &Value| {
        data::bounded(state, value)
    });
    env.add_filter(GENERATOR, |items: Value| {
        Value::from_object(Generator(items))
    });
    env.add_filter(ATTRIBUTE, |value: &Value, name: &str| {
        member(value, name, true)
    });
    env.add_filter(ITEM, |value: &Value, name: &str| member(value, name, false));

    env.add_filter("tojson", tojson);
    env.add_filter("string", string);
    env.add_filter("safe", |state: &State, value: &Value| {
        Ok::<_, Error>(Value::from_safe_string(
            python::str(state, value)?.into_owned(),
        ))
    });
    env.add_filter(
        "trim",
        |state: &State, value: &Value, chars: Option<&str>| {
            let text = python::str(state, value)?;
            Ok::<_, Error>(methods::strip(value, &text, chars, true, true))
        },
    );
    env.add_filter(
        "center",
        |state: &State, value: &Value, width: Option<usize>| {
            let width = Value::from(width.unwrap_or(80));
            methods::pad(state, &python::str(state, value)?, "center", &[width])
        },
    );
    env.add_filter("wordcount", |text: &str| {
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
        words.filter(|word| !word.is_empty()).count()
    });
    env.add_filter("float", |value: &Value, fallback: Option<Value>| {
        float(value)
            .map(Value::from)
            .or(fallback)
            .unwrap_or(Value::from(0.0))
    });
    env.add_filter("int", int);
    env.add_filter("round", round);
    env.add_filter("escape", escaped);
    env.add_filter("e", escaped);
    env.add_filter("truncate", truncate);
    env.add_filter("join", join);
    env.add_filter("indent", indent);
    env.add_filter("default", default);
    env.add_filter("d", default);

    env.add_test("iterable", |value: &Value| {
        !value.is_none() && is_collection(value)
    });
    env.add_test("sequence", |value: &Value| {
        is_collection(value) && value.downcast_object_ref::<Generator>().is_none()
    });
    env.add_test("callable", |value: &Value| value.kind() == ValueKind::Plain);

    env.add_function("raise_exception", |message: &Value| {
        Err::<Value, _>(invalid(
            message
                .as_str()
                .unwrap_or("raised by the template")
                .to_owned(),
        ))
    });
    env.add_function("joiner", globals::joiner);
    env.add_function("cycler", |items: Rest<Value>| globals::cycler(items.0));
    env.add_function("strftime_now", strftime_now);
    env
}

fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
}

/// The result of `select`, `map` and their kin, which in Python is true even when empty.
#[derive(Debug)]
struct Generator(Value);

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        match self.0.try_iter() {
            Ok(items) => Enumerator::Values(items.collect()),
            Err(_) => Enumerator::NonEnumerable,
        }
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

/// A method of a dictionary, named but not called.
#[derive(Debug)]
struct Method;

impl Object for Method {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

/// Jinja finds a dictionary's method before its key in `schema.items`, and after it in
/// `schema['items']`. JSON schemas have keys with such names.
fn member(value: &Value, name: &str, method_first: bool) -> Result<Value, Error> {
    match Dict::of(value) {
        Some(dict) if method_first || !dict.has(name) => Ok(Value::from_object(Method)),
        _ => value.get_attr(name),
    }
}

/// Python's `+`. Text added to a string marked safe is escaped for HTML, even with escaping off.
fn add(state: &State, left: &Value, right: &Value) -> Result<Value, Error> {
    if let (Some(a), Some(b)) = (left.as_str(), right.as_str()) {
        return Ok(match (left.is_safe(), right.is_safe()) {
            (false, false) => joined(a, b),
            (true, false) => Value::from_safe_string([a, &escape(b)].concat()),
            (false, true) => Value::from_safe_string(escape(a) + b),
            (true, true) => Value::from_safe_string([a, b].concat()),
        });
    }
    let is_list = |value: &Value| matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable);
    if is_list(left) && is_list(right) {
        let mut items = Vec::new();
        for item in left
            .try_iter()?
            .checked()
            .chain(right.try_iter()?.checked())
        {
            state.consume_fuel(1)?;
            items.push(data::bounded(state, &item?)?);
        }
        return Ok(if left.is_tuple() {
            Value::from(Tuple::from(items))
        } else {
            List::value(items)
        });
    }
    if !is_number(left) || !is_number(right) {
        return Err(invalid(format!(
            "can't add {} and {}",
            left.kind(),
            right.kind()
        )));
    }
    Ok(match (integer(left), integer(right)) {
        (Some(a), Some(b)) => whole(a.checked_add(b).ok_or_else(|| invalid("overflow"))?),
        _ => Value::from(f64::try_from(left.clone())? + f64::try_from(right.clone())?),
    })
}

fn is_number(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Number | ValueKind::Bool)
}

fn integer(value: &Value) -> Option<i128> {
    let exact = value.is_integer() || value.kind() == ValueKind::Bool;
    exact.then(|| i128::try_from(value.clone()).ok())?
}

fn whole(number: i128) -> Value {
    i64::try_from(number).map_or(Value::from(number), Value::from)
}

fn escape(text: &str) -> String {
    let text = text
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;");
    text.replace('"', "&#34;").replace('\'', "&#39;")
}

fn concat(state: &State, left: &Value, right: &Value) -> Result<Value, Error> {
    Ok(joined(
        &python::str(state, left)?,
        &python::str(state, right)?,
    ))
}

/// Templates add short strings to whole messages several times over. Going through a `String`
/// would copy each twice.
fn joined(a: &str, b: &str) -> Value {
    let mut shared = Arc::<[u8]>::new_uninit_slice(a.len() + b.len());
    let start = Arc::get_mut(&mut shared)
        .expect("a new Arc is unique")
        .as_mut_ptr()
        .cast::<u8>();
    // SAFETY: the two copies fill the slice with UTF-8, and `str` has the layout of `[u8]`.
    let text: Arc<str> = unsafe {
        start.copy_from_nonoverlapping(a.as_ptr(), a.len());
        start
            .add(a.len())
            .copy_from_nonoverlapping(b.as_ptr(), b.len());
        Arc::from_raw(Arc::into_raw(shared.assume_init()) as *const str)
    };
    Value::from(text)
}

fn remainder(state: &State, left: &Value, right: &Value) -> Result<Value, Error> {
    if let Some(pattern) = left.as_str() {
        let args = match right.is_tuple() {
            true => right.try_iter()?.collect(),
            false => vec![right.clone()],
        };
        return methods::format(state, FormatStyle::Printf, pattern, &args);
    }
    if let (Some(a), Some(b)) = (integer(left), integer(right)) {
        let rest = a.checked_rem(b).ok_or_else(|| invalid("modulo by zero"))?;
        return Ok(whole(if rest != 0 && (rest < 0) != (b < 0) {
            rest + b
        } else {
            rest
        }));
    }
    let (a, b) = (f64::try_from(left.clone())?, f64::try_from(right.clone())?);
    let rest = a % b;
    Ok(Value::from(if rest != 0.0 && (rest < 0.0) != (b < 0.0) {
        rest + b
    } else {
        rest
    }))
}

fn string(state: &State, value: &Value) -> Result<Value, Error> {
    match value.as_str() {
        Some(_) => Ok(value.clone()),
        None => python::str(state, value).map(Value::from),
    }
}

type Arguments = Rest<ValueOrKwargs>;

/// Matches a call's arguments, by position or keyword, to parameters. Null counts as absent.
fn bind<const N: usize>(args: Arguments, names: [&str; N]) -> Result<[Option<Value>; N], Error> {
    let args = args.into_values();
    let (positional, kwargs): (&[Value], Kwargs) = from_args(&args)?;
    let mut bound = [const { None }; N];
    for (position, name) in names.into_iter().enumerate() {
        let value = positional.get(position).cloned().or(kwargs.get(name)?);
        bound[position] = value.filter(|value: &Value| !value.is_none());
    }
    kwargs.assert_all_used()?;
    Ok(bound)
}

fn is_set(flag: Option<Value>) -> bool {
    flag.is_some_and(|flag| flag.is_true())
}

/// Reads an indentation that is given as text or as a number of spaces.
fn indentation(state: &State, width: &Value) -> Result<String, Error> {
    if let Some(text) = width.as_str() {
        return Ok(text.to_owned());
    }
    let spaces = i64::try_from(width.clone())?.max(0);
    state.consume_fuel(spaces as u64)?;
    Ok(" ".repeat(spaces as usize))
}

fn tojson(state: &State, value: &Value, args: Arguments) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(args, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indent.map(|width| indentation(state, &width)).transpose()?;
    let (item, key) = match separators {
        Some(pair) => (pair.get_item_by_index(0)?, pair.get_item_by_index(1)?),
        None if indent.is_some() => (Value::from(","), Value::from(": ")),
        None => (Value::from(", "), Value::from(": ")),
    };
    let style = Style {
        json: true,
        ensure_ascii: is_set(ensure_ascii),
        sort_keys: is_set(sort_keys),
        indent: indent.as_deref(),
        item_separator: &python::str(state, &item)?,
        key_separator: &python::str(state, &key)?,
    };
    style.print(state, value)
}

fn join(state: &State, items: &Value, args: Arguments) -> Result<String, Error> {
    let [separator, attribute] = bind(args, ["d", "attribute"])?;
    let separator = separator.unwrap_or_default();
    let separator = python::str(state, &separator)?;
    let mut out = String::new();
    for (position, item) in items.try_iter()?.checked().enumerate() {
        let mut item = item?;
        match &attribute {
            Some(path) if path.as_str().is_some() => {
                for name in python::str(state, path)?.split('.') {
                    item = item.get_attr(name)?;
                }
            }
            Some(index) => item = item.get_item(index)?,
            None => {}
        }
        let text = python::str(state, &item)?;
        state.consume_fuel(1 + ((separator.len() + text.len()) / BYTES_PER_FUEL) as u64)?;
        if position > 0 {
            out.push_str(&separator);
        }
        out.push_str(&text);
    }
    Ok(out)
}

fn indent(state: &State, text: &str, args: Arguments) -> Result<String, Error> {
    let [width, first, blank] = bind(args, ["width", "first", "blank"])?;
    let margin = indentation(state, &width.unwrap_or(Value::from(4)))?;
    let (first, blank) = (is_set(first), is_set(blank));
    let mut out = String::new();
    for (number, line) in methods::lines(&format!("{text}\n"), false)
        .iter()
        .enumerate()
    {
        state.consume_fuel(1 + (margin.len() / BYTES_PER_FUEL) as u64)?;
        if number > 0 {
            out.push('\n');
        }
        if if number == 0 {
            first
        } else {
            blank || !line.is_empty()
        } {
            out.push_str(&margin);
        }
        out.push_str(line);
    }
    Ok(out)
}

fn escaped(state: &State, value: &Value) -> Result<Value, Error> {
    if value.is_safe() {
        return Ok(value.clone());
    }
    Ok(Value::from_safe_string(escape(&python::str(state, value)?)))
}

fn float(value: &Value) -> Option<f64> {
    match value.as_str() {
        Some(text) => text.trim().parse().ok(),
        None => integer(value)
            .map(|n| n as f64)
            .or(f64::try_from(value.clone()).ok()),
    }
}

fn int(value: &Value, args: Arguments) -> Result<Value, Error> {
    let [fallback, None] = bind(args, ["default", "base"])? else {
        return Err(invalid("int takes no base"));
    };
    let exact = value
        .as_str()
        .map_or(integer(value), |text| text.trim().parse().ok());
    let number = exact.or(float(value).filter(|n| n.is_finite()).map(|n| n as i128));
    Ok(number.map(whole).or(fallback).unwrap_or(Value::from(0)))
}

fn round(value: &Value, args: Arguments) -> Result<Value, Error> {
    let [precision, method] = bind(args, ["precision", "method"])?;
    let digits = precision.map_or(Ok(0), u8::try_from)?;
    let (number, scale) = (f64::try_from(value.clone())?, 10f64.powi(digits.into()));
    Ok(match method.as_ref().and_then(Value::as_str) {
        Some("ceil") => Value::from((number * scale).ceil() / scale),
        Some("floor") => Value::from((number * scale).floor() / scale),
        _ if value.is_integer() => value.clone(),
        // Formatting rounds the exact value, and halves to even, as Python does.
        _ => Value::from(
            format!("{number:.0$}", digits.into())
                .parse()
                .unwrap_or(number),
        ),
    })
}

fn truncate(text: &str, args: Arguments) -> Result<String, Error> {
    let [length, split_words, end, leeway] = bind(args, ["length", "killwords", "end", "leeway"])?;
    let number = |given: Option<Value>, default| given.map_or(Ok(default), usize::try_from);
    let (length, leeway) = (number(length, 255)?, number(leeway, 5)?);
    if text.chars().count() <= length.saturating_add(leeway) {
        return Ok(text.to_owned());
    }
    let end = end.as_ref().and_then(Value::as_str).unwrap_or("...");
    let kept: String = text
        .chars()
        .take(length.saturating_sub(end.chars().count()))
        .collect();
    Ok(match kept.rsplit_once(' ') {
        Some((whole_words, _)) if !is_set(split_words) => [whole_words, end].concat(),
        _ => kept + end,
    })
}

fn default(value: &Value, args: Arguments) -> Result<Value, Error> {
    let is_null = args.first().is_some_and(|first| first.is_none());
    let [fallback, boolean] = bind(args, ["default_value", "boolean"])?;
    if !value.is_undefined() && (value.is_true() || !is_set(boolean)) {
        return Ok(value.clone());
    }
    Ok(fallback.unwrap_or(if is_null {
        Value::from(())
    } else {
        Value::from("")
    }))
}

pub fn strftime_now(pattern: &str) -> Result<String, Error> {
    let pattern = CString::new(pattern).map_err(|_| invalid("NUL in a time format"))?;
    let mut out = [0u8; 1024];
    // SAFETY: all zeros is a valid `tm`, and strftime writes at most the length that it is given.
    let len = unsafe {
        let mut local: libc::tm = std::mem::zeroed();
        libc::localtime_r(&libc::time(std::ptr::null_mut()), &mut local);
        libc::strftime(out.as_mut_ptr().cast(), out.len(), pattern.as_ptr(), &local)
    };
    Ok(String::from_utf8_lossy(&out[..len]).into_owned())
}
