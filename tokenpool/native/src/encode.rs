//! What the binding lacks: encoding by length, and a description of the pipeline.

use std::collections::BTreeSet;

use binding::UnifiedTokenizer;
use serde_json::json;
use tokenizers::{AddedToken, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use crate::{Failure, Kind, Outcome};

fn failure(cause: impl ToString) -> Failure {
    Kind::Tokenizer.with(cause)
}

/// Parses a tokenizer.json and drops it. The library panics on some damaged files, and inside
/// the binding's own constructor that would abort the process.
pub fn check(json: &[u8]) -> Outcome<()> {
    binding::parse(json).map(drop).map_err(failure)
}

/// Turns truncation and padding off, applies the Go type TokenizerOptions, and describes the result.
pub fn prepare(tokenizer: &mut UnifiedTokenizer, options: &[u8]) -> Outcome<String> {
    let UnifiedTokenizer::HuggingFace(tokenizer) = tokenizer else {
        return Err(failure("not a Hugging Face tokenizer"));
    };
    tokenizer.with_truncation(None).map_err(failure)?;
    tokenizer.with_padding(None);

    let (mut added, pre_tokenizer): (Vec<AddedToken>, Option<PreTokenizerWrapper>) =
        serde_json::from_slice(options).map_err(failure)?;
    if pre_tokenizer.is_some() {
        tokenizer.with_normalizer(None::<NormalizerWrapper>);
        tokenizer.with_pre_tokenizer(pre_tokenizer);
    }
    let known = tokenizer.get_added_vocabulary().get_vocab();
    added.retain(|token| !known.contains_key(&token.content));
    // Even with none to add, this matches the known ones to the normalizer again.
    tokenizer.add_tokens(&added);
    Ok(describe(tokenizer))
}

fn describe(tokenizer: &Tokenizer) -> String {
    let bpe = match tokenizer.get_model() {
        ModelWrapper::BPE(bpe) => Some(bpe),
        _ => None,
    };
    let mut pairs = BTreeSet::new();
    if let Some(bpe) = bpe.filter(|bpe| bpe.byte_fallback) {
        for token in bpe.get_vocab().keys() {
            let token = token.replace('▁', " ");
            let bytes = token.as_bytes().windows(2);
            pairs.extend(bytes.map(|pair| u16::from_be_bytes([pair[0], pair[1]])));
        }
    }
    json!({
        "normalizer": tokenizer.get_normalizer(),
        "pre_tokenizer": tokenizer.get_pre_tokenizer(),
        "added_tokens": tokenizer.get_added_tokens_decoder().values().collect::<Vec<_>>(),
        "byte_fallback": bpe.is_some_and(|bpe| bpe.byte_fallback),
        "vocabulary_pairs": pairs,
    })
    .to_string()
}

pub fn encode(tokenizer: &UnifiedTokenizer, text: &[u8], special: bool) -> Outcome<Vec<u32>> {
    binding::encode_ids(tokenizer, &String::from_utf8_lossy(text), special).map_err(failure)
}
