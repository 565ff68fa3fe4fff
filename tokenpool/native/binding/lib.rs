//! The C entry points that the Go package github.com/daulet/tokenizers calls.

// The included file is not ours to lint.
#![allow(warnings, clippy::all)]

include!(env!("WARMPATH_BINDING_SOURCE"));

// The library's generic code is slow to compile. Calling it from here, where the binding
// already instantiates most of it, keeps rebuilds of the main crate short.

pub fn parse(json: &[u8]) -> tokenizers::Result<Tokenizer> {
    Tokenizer::from_bytes(json)
}

pub fn encode_ids(
    tokenizer: &UnifiedTokenizer,
    text: &str,
    add_special_tokens: bool,
) -> tokenizers::Result<Vec<u32>> {
    let UnifiedTokenizer::HuggingFace(tokenizer) = tokenizer else {
        return Err("not a Hugging Face tokenizer".into());
    };
    let encoding = tokenizer.encode_fast(text, add_special_tokens)?;
    Ok(encoding.get_ids().to_vec())
}
