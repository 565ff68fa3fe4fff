//! The C entry points that the Go package github.com/daulet/tokenizers calls.

// The included file is not ours to lint.
#![allow(warnings, clippy::all)]

include!(env!("WARMPATH_BINDING_SOURCE"));

// The library's generic code is slow to compile. Calling it from here, where the binding
// already instantiates most of it, keeps the main crate's build short.

pub use tokenizers::utils::parallelism::set_parallelism;

use serde_json::{json, Value};
use tokenizers::{ModelWrapper, NormalizerWrapper, PreTokenizerWrapper};

pub fn parse(json: &[u8]) -> tokenizers::Result<()> {
    Tokenizer::from_bytes(json).map(drop)
}

fn hugging_face(tokenizer: &UnifiedTokenizer) -> tokenizers::Result<&Tokenizer> {
    match tokenizer {
        UnifiedTokenizer::HuggingFace(tokenizer) => Ok(tokenizer),
        _ => Err("not a Hugging Face tokenizer".into()),
    }
}

pub fn encode_ids(
    tokenizer: &UnifiedTokenizer,
    text: &str,
    add_special_tokens: bool,
) -> tokenizers::Result<Vec<u32>> {
    let encoding = hugging_face(tokenizer)?.encode_fast(text, add_special_tokens)?;
    Ok(encoding.get_ids().to_vec())
}

/// Turns truncation and padding off, and applies the Go type TokenizerOptions.
pub fn prepare(tokenizer: &mut UnifiedTokenizer, options: &[u8]) -> tokenizers::Result<()> {
    let UnifiedTokenizer::HuggingFace(tokenizer) = tokenizer else {
        return Err("not a Hugging Face tokenizer".into());
    };
    tokenizer.with_truncation(None)?;
    tokenizer.with_padding(None);

    let (mut added, pre_tokenizer): (Vec<tokenizers::AddedToken>, Option<PreTokenizerWrapper>) =
        serde_json::from_slice(options)?;
    if pre_tokenizer.is_some() {
        tokenizer.with_normalizer(None::<NormalizerWrapper>);
        tokenizer.with_pre_tokenizer(pre_tokenizer);
    }
    let known = tokenizer.get_added_vocabulary().get_vocab();
    added.retain(|token| !known.contains_key(&token.content));
    // Even with none to add, this matches the known ones to the normalizer again.
    tokenizer.add_tokens(&added);
    Ok(())
}

/// Gives what comes before the model, as tokenizer.json spells it.
pub fn parts(tokenizer: &UnifiedTokenizer) -> tokenizers::Result<Value> {
    let tokenizer = hugging_face(tokenizer)?;
    Ok(json!({
        "normalizer": tokenizer.get_normalizer(),
        "pre_tokenizer": tokenizer.get_pre_tokenizer(),
        "added_tokens": tokenizer.get_added_vocabulary(),
    }))
}

fn bpe(tokenizer: &UnifiedTokenizer) -> Option<&tokenizers::models::bpe::BPE> {
    match hugging_face(tokenizer).ok()?.get_model() {
        ModelWrapper::BPE(bpe) => Some(bpe),
        _ => None,
    }
}

/// Gives the tokens of a BPE in the style of SentencePiece.
pub fn byte_fallback_tokens(tokenizer: &UnifiedTokenizer) -> Option<Vec<String>> {
    let bpe = bpe(tokenizer).filter(|bpe| bpe.byte_fallback)?;
    Some(bpe.get_vocab().into_keys().collect())
}

/// Gives the model as tokenizer.json spells it, if it is a plain BPE.
pub fn bpe_model(tokenizer: &UnifiedTokenizer) -> tokenizers::Result<Value> {
    use tokenizers::Model;
    let bpe = bpe(tokenizer).ok_or("the model is not a BPE")?;
    if bpe.dropout.is_some_and(|chance| chance > 0.0) {
        return Err("the model has dropout".into());
    }
    let affixes = [&bpe.continuing_subword_prefix, &bpe.end_of_word_suffix];
    if affixes.into_iter().flatten().any(|affix| !affix.is_empty()) {
        return Err("the model marks parts of words".into());
    }
    // The library would complain of such a vocabulary on standard output.
    if (0..bpe.get_vocab_size() as u32).any(|id| bpe.id_to_token(id).is_none()) {
        return Err("the vocabulary's ids have gaps".into());
    }
    Ok(serde_json::to_value(bpe)?)
}
