//! Declares functions to gpt-oss: JSON schemas as the TypeScript-like text that Harmony makes of them.

use std::collections::HashSet;

use minijinja::Value;

use crate::builtin::check_length;
use crate::data::{Dict, List};
use crate::{python, Outcome};

/// Appends the tools section to `out`, up to about `limit` bytes.
pub fn declare(out: String, functions: &[&Dict], limit: usize) -> Outcome<String> {
    let mut writer = Writer { out, limit };
    writer.put(["# Tools\n\n## functions\n\nnamespace functions {\n\n"])?;
    for function in functions {
        for line in function.text("description").unwrap_or_default().lines() {
            writer.comment("", line)?;
        }
        writer.put(["type ", function.text("name").unwrap_or_default(), " = ("])?;
        if let Some(parameters) = function.get("parameters") {
            writer.put(["_: "])?;
            writer.schema(Schema::of(parameters), "")?;
        }
        writer.put([") => any;\n\n"])?;
    }
    writer.put(["} // namespace functions"])?;
    Ok(writer.out)
}

/// A schema that is no object, such as `true`, has no keywords.
#[derive(Clone, Copy)]
struct Schema<'v>(Option<&'v Dict>);

impl<'v> Schema<'v> {
    fn of(value: &'v Value) -> Self {
        Schema(Dict::of(value))
    }

    /// Gives a keyword's value, even if that is null.
    fn get(self, key: &str) -> Option<&'v Value> {
        self.0?.lookup(key)
    }

    fn text(self, key: &str) -> Option<&'v str> {
        self.get(key)?.as_str()
    }

    fn list(self, key: &str) -> Option<&'v [Value]> {
        List::of(self.get(key)?)
    }

    fn strings(self, key: &str) -> impl Iterator<Item = &'v str> {
        self.list(key)
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
    }

    /// A string is quoted but not escaped. That of an enum is bare in a property, and JSON elsewhere.
    fn default_note(self, in_property: bool) -> Option<String> {
        let value = self.get("default")?;
        let is_enum = self.list("enum").is_some_and(|values| !values.is_empty());
        let mut note = String::from("default: ");
        match value.as_str() {
            Some(text) if !is_enum => note.extend(["\"", text, "\""]),
            Some(text) if in_property => note.push_str(text),
            _ => write_json(&mut note, value),
        }
        Some(note)
    }
}

struct Writer {
    out: String,
    limit: usize,
}

impl Writer {
    fn put<'t>(&mut self, texts: impl IntoIterator<Item = &'t str>) -> Outcome<()> {
        self.out.extend(texts);
        check_length(&self.out, self.limit)
    }

    fn comment(&mut self, indent: &str, text: &str) -> Outcome<()> {
        self.put([indent, "// ", text, "\n"])
    }

    fn schema(&mut self, schema: Schema, indent: &str) -> Outcome<()> {
        if let Some(variants) = schema.list("oneOf") {
            for variant in variants.iter().map(Schema::of) {
                self.put(["\n"])?;
                self.variant(
                    variant,
                    indent,
                    [
                        variant.text("description"),
                        variant.default_note(false).as_deref(),
                    ],
                )?;
            }
            return Ok(());
        }
        let names = schema
            .strings("type")
            .map(|name| if name == "integer" { "number" } else { name });
        let names: Vec<&str> = names.collect();
        if !names.is_empty() {
            return self.put([&*names.join(" | ")]);
        }
        match (schema.text("type"), schema.get("items")) {
            (Some("object"), _) => self.object(schema, indent),
            (Some("string"), _) => match &schema.strings("enum").collect::<Vec<_>>()[..] {
                [] => self.put(["string"]),
                values => self.put(["\"", &values.join("\" | \""), "\""]),
            },
            (Some("number" | "integer"), _) => self.put(["number"]),
            (Some("boolean"), _) => self.put(["boolean"]),
            (Some("array"), None) => self.put(["Array<any>"]),
            (Some("array"), Some(items)) => {
                self.schema(Schema::of(items), indent)?;
                self.put(["[]"])
            }
            _ => self.put(["any"]),
        }
    }

    /// Writes a type, and adds null to one that is `nullable` unless that word is anywhere in it.
    fn nullable(&mut self, schema: Schema, indent: &str) -> Outcome<()> {
        let start = self.out.len();
        self.schema(schema, indent)?;
        let flag = schema
            .get("nullable")
            .filter(|flag| flag.kind() == minijinja::value::ValueKind::Bool);
        if flag.is_some_and(Value::is_true) && !self.out[start..].contains("null") {
            self.put([" | null"])?;
        }
        Ok(())
    }

    fn variant(&mut self, variant: Schema, indent: &str, notes: [Option<&str>; 2]) -> Outcome<()> {
        self.put([indent, " | "])?;
        self.nullable(variant, &[indent, "   "].concat())?;
        for (note, before) in notes.into_iter().flatten().zip([" // ", " "]) {
            self.put([before, note])?;
        }
        Ok(())
    }

    fn object(&mut self, schema: Schema, indent: &str) -> Outcome<()> {
        if let Some(description) = schema.text("description") {
            self.comment(indent, description)?;
        }
        self.put(["{\n"])?;
        let required: HashSet<&str> = schema.strings("required").collect();
        let properties = schema.get("properties").and_then(Dict::of);
        for (name, property) in properties.into_iter().flat_map(Dict::iter) {
            let property = Schema::of(property);
            let label = [
                indent,
                name,
                if required.contains(name) { ":" } else { "?:" },
            ]
            .concat();
            self.heading(property, indent)?;
            match property.list("oneOf") {
                Some(variants) => self.union_property(&label, property, variants, indent)?,
                None => self.property(&label, property, indent)?,
            }
        }
        self.put([indent, "}"])
    }

    fn heading(&mut self, property: Schema, indent: &str) -> Outcome<()> {
        if let Some(title) = property.text("title") {
            self.put([indent, "// ", title, "\n", indent, "//\n"])?;
        }
        if let (Some(description), None) = (property.text("description"), property.get("oneOf")) {
            self.comment(indent, description)?;
        }
        if property
            .list("examples")
            .is_some_and(|examples| !examples.is_empty())
        {
            self.comment(indent, "Examples:")?;
        }
        (property.strings("examples"))
            .try_for_each(|example| self.put([indent, "// - \"", example, "\"\n"]))
    }

    fn property(&mut self, label: &str, property: Schema, indent: &str) -> Outcome<()> {
        self.put([label, " "])?;
        self.nullable(property, &[indent, "    "].concat())?;
        match (property.default_note(true), property.get("oneOf")) {
            (Some(note), None) => self.put([", // ", &note, "\n"]),
            _ => self.put([",\n"]),
        }
    }

    fn union_property(
        &mut self,
        label: &str,
        property: Schema,
        variants: &[Value],
        indent: &str,
    ) -> Outcome<()> {
        let own = property.text("description");
        let first = variants
            .first()
            .and_then(|first| Schema::of(first).text("description"));
        let above = own.filter(|_| own != first);
        for note in [above, property.default_note(true).as_deref()]
            .into_iter()
            .flatten()
        {
            self.comment(indent, note)?;
        }
        self.put([label, "\n"])?;
        for (at, variant) in variants.iter().map(Schema::of).enumerate() {
            // The property's description stands for the first variant's, and for any that repeats it.
            let description = (variant.text("description"))
                .filter(|text| Some(*text) != own && (at > 0 || own.is_none()));
            self.variant(
                variant,
                indent,
                [description, variant.default_note(true).as_deref()],
            )?;
            self.put(["\n"])?;
        }
        self.put([indent, ",\n"])
    }
}

/// Writes JSON as serde_json does, which Harmony uses, with keys in their given order.
fn write_json(out: &mut String, value: &Value) {
    use serde_json::Value as Json;
    if let Some(dict) = Dict::of(value) {
        out.push('{');
        for (at, (key, value)) in dict.iter().enumerate() {
            out.extend([
                if at > 0 { "," } else { "" },
                &Json::from(key).to_string(),
                ":",
            ]);
            write_json(out, value);
        }
        return out.push('}');
    }
    if let Some(items) = List::of(value) {
        out.push('[');
        for (at, item) in items.iter().enumerate() {
            out.push_str(if at > 0 { "," } else { "" });
            write_json(out, item);
        }
        return out.push(']');
    }
    let scalar = match value.as_str() {
        Some(text) => Json::from(text),
        None if value.is_none() => Json::Null,
        None if value.is_number() => number(value),
        None => Json::from(value.is_true()),
    };
    out.push_str(&scalar.to_string());
}

/// Returns a number as Harmony reads it from Python's text. One that is no 64-bit integer is not
/// correctly rounded: the digits that fit in 64 bits are scaled by a power of ten.
fn number(value: &Value) -> serde_json::Value {
    let text = python::dumps(value).unwrap_or_default();
    if let Ok(integer) =
        (text.parse::<i64>().map(Into::into)).or(text.parse::<u64>().map(Into::into))
    {
        return integer;
    }
    let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    let fraction = digits
        .split_once('.')
        .map_or(0, |(_, fraction)| fraction.len());
    let mut exponent = exponent.parse::<i32>().unwrap_or_default() - fraction as i32;
    let (mut kept, mut is_full) = (0u64, false);
    for digit in digits.chars().filter_map(|c| c.to_digit(10)) {
        match kept
            .checked_mul(10)
            .and_then(|tens| tens.checked_add(digit.into()))
        {
            Some(more) if !is_full => kept = more,
            _ => (is_full, exponent) = (true, exponent + 1),
        }
    }
    let mut float = if text.starts_with('-') {
        -(kept as f64)
    } else {
        kept as f64
    };
    if exponent < -308 {
        (float, exponent) = (float / 1e308, exponent + 308);
    }
    let power: f64 = format!("1e{}", exponent.abs()).parse().unwrap_or(1.0);
    (if exponent < 0 {
        float / power
    } else {
        float * power
    })
    .into()
}
