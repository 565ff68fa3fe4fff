//! The names that the binding takes from tiktoken-rs. Package assets converts a tiktoken.model
//! instead, so no such tokenizer is ever made.

use std::collections::HashSet;

pub type Rank = u32;

pub enum CoreBPE {}

impl CoreBPE {
    pub fn new<R, S>(_ranks: R, _special: S, _pattern: &str) -> Result<CoreBPE, &'static str> {
        Err("this build has no tiktoken")
    }

    pub fn encode(&self, _text: &str, _special: &HashSet<&str>) -> (Vec<Rank>, usize) {
        match *self {}
    }

    pub fn decode(&self, _ids: Vec<Rank>) -> Result<String, &'static str> {
        match *self {}
    }
}
