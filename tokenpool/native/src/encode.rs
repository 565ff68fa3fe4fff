//! What the binding lacks: encoding by length, and a description of the pipeline.

use std::collections::BTreeSet;

use binding::UnifiedTokenizer;

use crate::fast::Fast;
use crate::{Failure, Kind, Outcome, Reply};

pub fn failure(cause: impl ToString) -> Failure {
    Kind::Tokenizer.with(cause)
}

/// Parses a tokenizer.json and drops it. The library panics on some damaged files, and inside
/// the binding's own constructor that would abort the process.
pub fn check(json: &[u8]) -> Outcome<()> {
    binding::parse(json).map_err(failure)
}

/// Applies the Go type TokenizerOptions, and describes the result as the Go type Pipeline.
pub fn prepare(tokenizer: &mut UnifiedTokenizer, options: &[u8]) -> Outcome<String> {
    binding::prepare(tokenizer, options).map_err(failure)?;
    let mut pipeline = binding::parts(tokenizer).map_err(failure)?;
    if let Some(tokens) = binding::byte_fallback_tokens(tokenizer) {
        let mut pairs = BTreeSet::new();
        for token in tokens {
            let token = token.replace('▁', " ");
            let bytes = token.as_bytes().windows(2);
            pairs.extend(bytes.map(|pair| u16::from_be_bytes([pair[0], pair[1]])));
        }
        pipeline["byte_fallback"] = true.into();
        pipeline["vocabulary_pairs"] = pairs.into_iter().collect();
    }
    Ok(pipeline.to_string())
}

/// Encodes texts that lie one after another, with one of the encoders. Only the library adds
/// special tokens. The fast one stops before a text that it doesn't cover.
pub fn each(
    library: Option<&UnifiedTokenizer>,
    fast: Option<&Fast>,
    mut texts: &[u8],
    lengths: &[usize],
    add_special_tokens: bool,
) -> Outcome<Reply> {
    let mut ids = Vec::with_capacity(texts.len() / 2);
    let mut ends = Vec::with_capacity(lengths.len());
    for &length in lengths {
        let bytes;
        (bytes, texts) = texts.split_at(length);
        let text = simdutf8::basic::from_utf8(bytes)
            .map_or_else(|_| String::from_utf8_lossy(bytes), Into::into);
        ids.extend(match (fast, library) {
            (Some(fast), _) => match fast.encode(&text) {
                Some(ids) => ids,
                None => break,
            },
            (None, Some(library)) => {
                binding::encode_ids(library, &text, add_special_tokens).map_err(failure)?
            }
            (None, None) => return Err(failure("no encoder was given")),
        });
        ends.push(ids.len());
    }
    Ok(Reply {
        ids: ids.into(),
        ends: ends.into(),
        ..Reply::default()
    })
}
