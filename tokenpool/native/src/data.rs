//! The lists and dictionaries that templates see.
//!
//! Each knows its depth and size. Dropping, printing and comparing values all recurse, so a
//! template that could nest them without limit could overflow the stack or never finish.

use std::collections::HashMap;
use std::sync::Arc;

use minijinja::value::{Enumerator, Object, ObjectRepr, Tuple, ValueKind};
use minijinja::{Error, State, Value};

use crate::python::invalid;

/// Above the limit on JSON, so that a template can wrap any request.
const MAX_DEPTH: u32 = 320;
const MAX_NODES: u32 = 4 << 20;
/// A dictionary with more keys than this gets an index.
const SCANNED_KEYS: usize = 16;

#[derive(Clone, Copy, Debug, Default)]
struct Extent {
    depth: u32,
    nodes: u32,
}

impl Extent {
    fn of(value: &Value) -> Option<Extent> {
        if value.as_object().is_none() {
            Some(Extent::default())
        } else if let Some(dict) = Dict::of(value) {
            Some(dict.extent)
        } else {
            value.downcast_object_ref::<List>().map(|list| list.extent)
        }
    }

    /// Also measures a tuple, which holds no tuple.
    fn measure(value: &Value) -> Extent {
        let mut extent = Extent::of(value).unwrap_or_default();
        if value.is_tuple() {
            value
                .try_iter()
                .into_iter()
                .flatten()
                .for_each(|item| extent.include(&item));
        }
        extent
    }

    fn include(&mut self, child: &Value) {
        let child = Extent::measure(child);
        self.depth = self.depth.max(child.depth + 1);
        self.nodes = self.nodes.saturating_add(child.nodes).saturating_add(1);
    }
}

#[derive(Debug)]
pub struct List {
    items: Vec<Value>,
    extent: Extent,
}

impl List {
    pub fn value(items: Vec<Value>) -> Value {
        let mut extent = Extent::default();
        items.iter().for_each(|item| extent.include(item));
        Value::from_object(List { items, extent })
    }

    pub fn of(value: &Value) -> Option<&[Value]> {
        Some(&value.downcast_object_ref::<List>()?.items)
    }
}

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.items.get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.items.len())
    }
}

/// A dictionary in insertion order. As in Python, a repeated key keeps its first place.
#[derive(Clone, Debug, Default)]
pub struct Dict {
    entries: Vec<(Value, Value)>,
    index: HashMap<Value, usize>,
    extent: Extent,
}

impl Dict {
    pub fn of(value: &Value) -> Option<&Dict> {
        value.downcast_object_ref()
    }

    fn position(&self, key: &Value) -> Option<usize> {
        match key.as_str() {
            _ if !self.index.is_empty() => self.index.get(key).copied(),
            Some(key) => self.scan(key),
            None => self.entries.iter().position(|(k, _)| k == key),
        }
    }

    fn scan(&self, key: &str) -> Option<usize> {
        (self.entries.iter()).position(|(k, _)| k.as_str() == Some(key))
    }

    /// Returns the value of `key`, even if it is null.
    pub fn lookup(&self, key: &str) -> Option<&Value> {
        let position = if self.index.is_empty() {
            self.scan(key)
        } else {
            self.position(&Value::from(key))
        };
        Some(&self.entries[position?].1)
    }

    /// Returns the value of `key`, unless it is absent or null.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.lookup(key).filter(|value| !value.is_none())
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.lookup(key)?.as_str()
    }

    pub fn has(&self, key: &str) -> bool {
        self.lookup(key).is_some()
    }

    /// Gives the entries whose keys are strings, as all of a JSON object's are.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        (self.entries.iter()).filter_map(|(key, value)| Some((key.as_str()?, value)))
    }

    pub fn set(&mut self, key: impl Into<Value>, value: impl Into<Value>) {
        let (key, value) = (key.into(), value.into());
        self.extent.include(&value);
        if let Some(position) = self.position(&key) {
            self.entries[position].1 = value;
            return;
        }
        self.extent.include(&key);
        self.entries.push((key, value));
        if self.entries.len() > SCANNED_KEYS {
            for position in self.index.len()..self.entries.len() {
                (self.index).insert(self.entries[position].0.clone(), position);
            }
        }
    }

    /// Copies the entry for `key` from `other`, unless it is absent or null.
    pub fn copy(&mut self, other: &Dict, key: &str) {
        if let Some(value) = other.get(key) {
            self.set(key, value.clone());
        }
    }

    /// Copies the entries of `other` that `keep` accepts.
    pub fn merge(&mut self, other: &Dict, keep: impl Fn(&str, &Value) -> bool) {
        for (key, value) in &other.entries {
            if keep(key.as_str().unwrap_or_default(), value) {
                self.set(key.clone(), value.clone());
            }
        }
    }

    pub fn value(self) -> Value {
        Value::from_object(self)
    }
}

impl Object for Dict {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        Some(self.entries[self.position(key)?].1.clone())
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        self.lookup(key).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.entries.iter().map(|(key, _)| key.clone()).collect())
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(self.entries.len())
    }
}

/// Copies a value that a template built into lists and dictionaries of bounded extent.
/// The copy refers to no namespace, so it can't be part of a cycle.
pub fn bounded(state: &State, value: &Value) -> Result<Value, Error> {
    let value = copy_into_data(state, value, 0)?;
    let extent = Extent::measure(&value);
    if extent.depth > MAX_DEPTH || extent.nodes > MAX_NODES {
        return Err(invalid("a value is too deep or too large"));
    }
    Ok(value)
}

fn copy_into_data(state: &State, value: &Value, depth: u32) -> Result<Value, Error> {
    if Extent::of(value).is_some() || value.kind() == ValueKind::Plain {
        return Ok(value.clone());
    }
    if depth > MAX_DEPTH {
        return Err(invalid("a value is too deep"));
    }
    let copy = |item: &Value| {
        state.consume_fuel(1)?;
        copy_into_data(state, item, depth + 1)
    };
    if value.kind() == ValueKind::Map {
        let mut dict = Dict::default();
        for key in value.try_iter()? {
            dict.set(copy(&key)?, copy(&value.get_item(&key)?)?);
        }
        return Ok(dict.value());
    }
    let items = value.try_iter()?.checked().map(|item| copy(&item?));
    let items = items.collect::<Result<Vec<_>, _>>()?;
    // A tuple has no record of its extent, so one that holds another becomes a list.
    if value.is_tuple() && !items.iter().any(Value::is_tuple) {
        return Ok(Value::from(Tuple::from(items)));
    }
    Ok(List::value(items))
}
