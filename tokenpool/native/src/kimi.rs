//! What the Python class of Kimi's tokenizer does to tools before the chat template sees them.
//!
//! It sorts their keys. From K2.5 on it also declares them in a TypeScript-like text, and the
//! template falls back to JSON if some schema can't be put that way.

use std::collections::HashSet;

use minijinja::value::ValueKind;
use minijinja::Value;

use crate::builtin::{check_length, function};
use crate::data::{Dict, List};
use crate::template::Template;
use crate::{python, Outcome};

const DECLARATIONS: &str = "tools_ts_str";
const INDENT: &str = "  ";

/// Rewrites the tools among a template's variables. `limit` bounds the declarations, in bytes.
pub fn prepare_tools(variables: &mut Dict, template: &Template, limit: usize) -> Outcome<()> {
    let Some(tools) = variables.get("tools").map(sorted) else {
        return Ok(());
    };
    if tools.is_true() && template.mentions(DECLARATIONS) {
        let mut writer = Writer {
            out: String::new(),
            limit,
        };
        let declared = List::of(&tools).and_then(|tools| writer.tools(tools));
        check_length(&writer.out, limit)?;
        if declared.is_some() {
            variables.set(DECLARATIONS, writer.out);
        }
    }
    variables.set("tools", tools);
    Ok(())
}

fn sorted(value: &Value) -> Value {
    if let Some(items) = List::of(value) {
        return List::value(items.iter().map(sorted).collect());
    }
    let Some(dict) = Dict::of(value) else {
        return value.clone();
    };
    let mut entries: Vec<_> = dict.iter().collect();
    entries.sort_unstable_by_key(|(key, _)| *key);
    let mut out = Dict::default();
    for (key, value) in entries {
        out.set(key, sorted(value));
    }
    out.value()
}

#[derive(Default)]
struct Type<'v> {
    description: &'v str,
    /// Such as `maximum: 9, minimum: 1`.
    bounds: String,
    shape: Shape<'v>,
}

enum Shape<'v> {
    Text(String),
    Array(Box<Type<'v>>),
    AnyOf(Vec<Type<'v>>),
    /// The fields, and the type of any others.
    Object(Vec<Field<'v>>, Option<Box<Type<'v>>>),
}

impl Default for Shape<'_> {
    fn default() -> Self {
        Shape::Text("any".into())
    }
}

struct Field<'v> {
    name: &'v str,
    optional: bool,
    default: Option<&'v Value>,
    of: Type<'v>,
}

impl<'v> Type<'v> {
    fn named(name: &str) -> Self {
        Type {
            shape: Shape::Text(name.into()),
            ..Type::default()
        }
    }

    fn described(schema: &'v Dict, bounds: &[&str], shape: Shape<'v>) -> Option<Self> {
        let bounds = schema.iter().filter(|(key, _)| bounds.contains(key));
        let bounds =
            bounds.map(|(key, value)| Some(format!("{key}: {}", python::show(value).ok()?)));
        let description = schema.get("description").filter(|text| text.is_true());
        Some(Type {
            description: description.map_or(Some(""), Value::as_str)?,
            bounds: bounds.collect::<Option<Vec<_>>>()?.join(", "),
            shape,
        })
    }
}

/// Reads the schemas of one function. Each method gives nothing for a schema that Kimi refuses.
#[derive(Default)]
struct Reader {
    definitions: Dict,
    refers_to_root: bool,
}

impl Reader {
    fn read<'v>(&mut self, value: &'v Value) -> Option<Type<'v>> {
        if value.kind() == ValueKind::Bool {
            return Some(Type::named(if value.is_true() { "any" } else { "null" }));
        }
        let schema = Dict::of(value)?;
        let (bounds, shape): (&[&str], _) = if schema.has("$ref") {
            (&[], Shape::Text(self.resolve(schema.text("$ref")?)?.into()))
        } else if let Some(choices) = schema.lookup("anyOf") {
            let choices = List::of(choices)?.iter().map(|choice| self.read(choice));
            (&[], Shape::AnyOf(choices.collect::<Option<_>>()?))
        } else if let Some(values) = schema.lookup("enum") {
            (
                &[],
                Shape::Text(enumeration(List::of(values)?, schema.get("type"))?),
            )
        } else if let Some(names) = schema.get("type").and_then(List::of) {
            (&[], Shape::Text(union(names)?))
        } else if !value.is_true() {
            return Some(Type::default());
        } else {
            match schema.text("type")? {
                "object" => (&[], self.object(schema)?),
                "array" => {
                    let items = schema.get("items").filter(|items| items.is_true());
                    let items = items.map_or(Some(Type::default()), |items| self.read(items))?;
                    (&["minItems", "maxItems"], Shape::Array(items.into()))
                }
                "string" => (
                    &["minLength", "maxLength", "pattern"],
                    Shape::Text("string".into()),
                ),
                "number" | "integer" => (&["minimum", "maximum"], Shape::Text("number".into())),
                other => (&[], Shape::Text(other.into())),
            }
        };
        Type::described(schema, bounds, shape)
    }

    fn resolve<'v>(&mut self, reference: &'v str) -> Option<&'v str> {
        if reference == "#" {
            self.refers_to_root = true;
            return Some("parameters");
        }
        let name = reference.strip_prefix("#/$defs/")?.rsplit('/').next()?;
        self.definitions.has(name).then_some(name)
    }

    fn object<'v>(&mut self, schema: &'v Dict) -> Option<Shape<'v>> {
        if let Some(definitions) = schema.get("$defs").filter(|given| given.is_true()) {
            self.definitions.merge(Dict::of(definitions)?, |_, _| true);
        }
        let others = match schema.get("additionalProperties") {
            None => None,
            Some(others) if others.kind() == ValueKind::Bool && !others.is_true() => {
                Some(Type::named("never"))
            }
            Some(others) => Some(self.read(others)?),
        };
        let mut fields = Vec::new();
        if let Some(properties) = schema.lookup("properties") {
            let required = schema.lookup("required").map_or(Some(&[][..]), List::of)?;
            let required: HashSet<&str> = required.iter().filter_map(Value::as_str).collect();
            for (name, property) in Dict::of(properties)?.iter() {
                fields.push(Field {
                    name,
                    optional: !required.contains(name),
                    default: Dict::of(property).and_then(|property| property.get("default")),
                    of: self.read(property)?,
                });
            }
        }
        Some(Shape::Object(fields, others.map(Box::new)))
    }
}

fn union(names: &[Value]) -> Option<String> {
    let names = names.iter().map(|name| match name.as_str()? {
        name @ ("string" | "number" | "boolean" | "null") => Some(name),
        "integer" => Some("number"),
        "object" => Some("{}"),
        "array" => Some("Array<any>"),
        _ => None,
    });
    Some(names.collect::<Option<Vec<_>>>()?.join(" | "))
}

fn enumeration(values: &[Value], declared: Option<&Value>) -> Option<String> {
    let is_null = |name: &Value| name.as_str() == Some("null");
    let declared = match declared.and_then(List::of) {
        None => declared,
        Some([only]) => Some(only),
        Some([null, other] | [other, null]) if is_null(null) => Some(other),
        Some(_) => return None,
    };
    let texts = values.iter().map(|value| {
        let is_bool = value.kind() == ValueKind::Bool;
        let fits = match declared.and_then(Value::as_str) {
            Some("string") => value.as_str().is_some(),
            Some("number") => is_bool || value.is_number(),
            Some("integer") => is_bool || value.is_integer(),
            Some("boolean") => is_bool,
            _ => true,
        };
        match value.as_str() {
            _ if !fits && !value.is_none() => None,
            Some(text) => Some(format!("\"{text}\"")),
            None => python::show(value).ok(),
        }
    });
    Some(texts.collect::<Option<Vec<_>>>()?.join(" | "))
}

/// Each method gives nothing once a schema is refused or the limit is passed.
struct Writer {
    out: String,
    limit: usize,
}

impl Writer {
    fn put<'t>(&mut self, texts: impl IntoIterator<Item = &'t str>) -> Option<()> {
        self.out.extend(texts);
        (self.out.len() <= self.limit).then_some(())
    }

    fn tools(&mut self, tools: &[Value]) -> Option<()> {
        self.put(["# Tools\n\n## functions\nnamespace functions {\n"])?;
        for tool in tools {
            self.function(function(tool).ok()?)?;
        }
        self.put(["}\n"])
    }

    fn function(&mut self, function: &Dict) -> Option<()> {
        let (mut reader, none) = (Reader::default(), Dict::default());
        let mut root = reader.object(function.get("parameters").map_or(Some(&none), Dict::of)?)?;
        if let (true, Shape::Object(fields, _)) = (reader.refers_to_root, &root) {
            self.put(["interface parameters "])?;
            self.object(fields.iter(), None, "")?;
            self.put(["\n"])?;
            root = Shape::Text("parameters".into());
        }
        for (name, schema) in reader.definitions.clone().iter() {
            let definition = reader.read(schema).filter(|_| Dict::of(schema).is_some())?;
            self.comment(definition.description, "")?;
            self.put(["interface ", name, " "])?;
            self.shape(&definition.shape, "")?;
            self.put(["\n"])?;
        }
        self.comment(function.text("description").unwrap_or_default(), "")?;
        self.put(["type ", function.text("name")?, " = (_: "])?;
        self.shape(&root, "")?;
        self.put([") => any;\n"])
    }

    fn comment(&mut self, text: &str, indent: &str) -> Option<()> {
        if text.is_empty() {
            return Some(());
        }
        text.split('\n').try_for_each(|line| match line {
            "" => self.put(["\n"]),
            line => self.put([indent, "// ", line, "\n"]),
        })
    }

    fn notes(&mut self, of: &Type, indent: &str) -> Option<()> {
        self.comment(of.description, indent)?;
        match of.bounds.as_str() {
            "" => Some(()),
            bounds => self.put([indent, "// ", bounds, "\n"]),
        }
    }

    fn shape(&mut self, shape: &Shape, indent: &str) -> Option<()> {
        match shape {
            Shape::Text(text) => self.put([text.as_str()]),
            Shape::AnyOf(choices) => choices.iter().enumerate().try_for_each(|(at, choice)| {
                self.put((at > 0).then_some(" | "))?;
                self.shape(&choice.shape, indent)
            }),
            Shape::Array(items) if items.description.is_empty() && items.bounds.is_empty() => {
                self.put(["Array<"])?;
                self.shape(&items.shape, indent)?;
                self.put([">"])
            }
            Shape::Array(items) => {
                let inner = &[indent, INDENT].concat();
                self.put(["Array<\n"])?;
                self.notes(items, inner)?;
                self.put([inner.as_str()])?;
                self.shape(&items.shape, inner)?;
                self.put(["\n", indent, ">"])
            }
            Shape::Object(fields, others) => {
                let group = |optional| {
                    fields
                        .iter()
                        .filter(move |field| field.optional == optional)
                };
                self.object(group(false).chain(group(true)), others.as_deref(), indent)
            }
        }
    }

    fn object<'f>(
        &mut self,
        fields: impl Iterator<Item = &'f Field<'f>>,
        others: Option<&Type>,
        indent: &str,
    ) -> Option<()> {
        let inner: &str = &[indent, INDENT].concat();
        let mut before = "{\n";
        for field in fields {
            self.put([before])?;
            before = ",\n";
            self.notes(&field.of, inner)?;
            if let Some(default) = field.default {
                let is_scalar = matches!(default.kind(), ValueKind::Bool | ValueKind::Number);
                let print = if is_scalar {
                    python::show
                } else {
                    python::dumps
                };
                self.put([inner, "// Default: ", &print(default).ok()?, "\n"])?;
            }
            self.put([inner, field.name, if field.optional { "?: " } else { ": " }])?;
            self.shape(&field.of.shape, inner)?;
        }
        match others {
            None if before == "{\n" => return self.put(["{}"]),
            None => {}
            Some(others) => {
                self.put([before, inner, "[k: string]: "])?;
                self.shape(&others.shape, inner)?;
            }
        }
        self.put(["\n", indent, "}"])
    }
}
