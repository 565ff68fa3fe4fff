//! The fast encoder, fastokens. It is made from the library's tokenizer, never from a file.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::OnceLock;
use std::{io, mem, thread};

use binding::UnifiedTokenizer;
use fastokens::tiktoken::{
    DEEPSEEK_SPLIT1_PATTERN, DEEPSEEK_SPLIT2_PATTERN, DEEPSEEK_SPLIT3_PATTERN, KIMI_PATTERN,
};
use serde_json::{json, Value};

use crate::encode::failure;
use crate::Outcome;

/// For byte-level models fastokens keeps a cache of words in each thread, whose own limits come
/// to over 200 MB a model. Emptying a thread's caches after this much text keeps them far smaller.
const TEXT_BYTES_PER_CACHE: usize = 8 << 20;
/// For other models it keeps 200,000 words of any length, in caches that can't be emptied.
const MAX_WORD_BYTES: usize = 128;
/// The Mongolian vowel separator, which the library's patterns don't take for a space.
const SPACE_ONLY_TO_PCRE2: char = '\u{180e}';
/// How many tokens of the vocabulary are spelt out for the trial, at most.
const TRIAL_TOKENS: usize = 1 << 14;

/// Counts the encoders that have been freed. Dropping one writes it.
static FREED: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The text that this thread has encoded since its caches were emptied.
    static ENCODED_BYTES: Cell<usize> = const { Cell::new(0) };
    static FREED_SEEN: Cell<usize> = const { Cell::new(0) };
}

pub struct Fast {
    tokenizer: fastokens::Tokenizer,
    family: Family,
}

/// The pipelines that fastokens runs quickly, and with caches that can be kept small.
#[derive(Clone, Copy)]
enum Family {
    ByteLevel,
    SentencePiece,
}

impl Family {
    fn of(pre_tokenizer: &Value) -> Option<Family> {
        let maps_bytes = |step: &Value, use_regex: bool| {
            step["type"] == "ByteLevel"
                && step["use_regex"] == use_regex
                && step["add_prefix_space"] == false
        };
        let isolates = |step: &Value, pattern: &str| {
            step["pattern"]["Regex"] == pattern
                && step["behavior"] == "Isolated"
                && step["invert"] == false
        };
        // PCRE2 has no intersection of classes, which leaves such a pattern to a slow matcher.
        let splits_quickly = |step: &Value| {
            let pattern = step["pattern"]["Regex"].as_str();
            isolates(step, KIMI_PATTERN) || pattern.is_some_and(|pattern| !pattern.contains("&&"))
        };
        let byte_level = match pre_tokenizer["pretokenizers"].as_array().map(Vec::as_slice) {
            None if pre_tokenizer.is_null() || pre_tokenizer["pattern"]["String"] == " " => {
                return Some(Family::SentencePiece)
            }
            None => maps_bytes(pre_tokenizer, true),
            Some([split, bytes]) => splits_quickly(split) && maps_bytes(bytes, false),
            Some([digits, han, words, bytes]) => {
                isolates(digits, DEEPSEEK_SPLIT1_PATTERN)
                    && isolates(han, DEEPSEEK_SPLIT2_PATTERN)
                    && isolates(words, DEEPSEEK_SPLIT3_PATTERN)
                    && maps_bytes(bytes, false)
            }
            Some(_) => false,
        };
        byte_level.then_some(Family::ByteLevel)
    }
}

impl Fast {
    /// Fails for a tokenizer that fastokens doesn't cover. It leaves out the steps that only add
    /// special tokens or decode.
    pub fn new(library: &UnifiedTokenizer) -> Outcome<Fast> {
        keep_to_one_thread()?;
        let mut parts = binding::parts(library).map_err(failure)?;
        let family = Family::of(&parts["pre_tokenizer"])
            .ok_or_else(|| failure("the pre-tokenizer is of another kind"))?;
        parts["model"] = binding::bpe_model(library).map_err(failure)?;
        let tokenizer = fastokens::Tokenizer::from_json(parts).map_err(failure)?;
        Ok(Fast { tokenizer, family })
    }

    /// Gives nothing for a text that must be left to the library.
    pub fn encode(&self, text: &str) -> Option<Vec<u32>> {
        let covered = match self.family {
            Family::ByteLevel => !text.contains(SPACE_ONLY_TO_PCRE2),
            Family::SentencePiece => self.has_only_short_words(text),
        };
        ENCODED_BYTES.set(ENCODED_BYTES.get() + text.len());
        covered.then(|| self.tokenizer.encode(text).ok())?
    }

    /// A word ends between two characters that are neighbours in no token.
    fn has_only_short_words(&self, text: &str) -> bool {
        let Some(pairs) = self.tokenizer.model().bigram_bridge_table() else {
            return false;
        };
        let normalizer = self.tokenizer.normalizer();
        let text = normalizer.map_or(text.into(), |normalizer| normalizer.normalize(text));
        let same_word = |a: &u8, b: &u8| pairs.is_bridgeable(*a, *b) || b & 0xc0 == 0x80;
        (text.as_bytes().chunk_by(same_word)).all(|word| word.len() <= MAX_WORD_BYTES)
    }

    /// Spells out tokens from all over the vocabulary, out of their order.
    pub fn trial_text(&self, library: &UnifiedTokenizer) -> Outcome<String> {
        const PRIME: usize = 1_000_003;
        let size = self.tokenizer.model().vocab_size();
        let ids = (0..size.min(TRIAL_TOKENS)).map(|i| (i * PRIME % size) as u32);
        (library.decode(&ids.collect::<Vec<_>>(), false)).map_err(failure)
    }
}

impl Drop for Fast {
    fn drop(&mut self) {
        FREED.fetch_add(1, Ordering::Relaxed);
    }
}

/// Empties this thread's caches if they have had their share of text, or may hold the words of an
/// encoder that is gone.
pub fn trim_caches() {
    let freed = FREED.load(Ordering::Relaxed);
    let outlived = FREED_SEEN.replace(freed) != freed;
    if ENCODED_BYTES.get() > if outlived { 0 } else { TEXT_BYTES_PER_CACHE } {
        ENCODED_BYTES.set(0);
        fastokens::models::bpe::__bench_reset_thread_caches();
    }
}

/// fastokens counts the caller's CPUs once. For each, it then starts a thread that would escape
/// the workers' CPUs and priority, and compiles each pattern again. So it is asked first from a
/// thread that has one CPU, which holds whatever the environment says.
fn keep_to_one_thread() -> Outcome<()> {
    static KEPT: OnceLock<io::Result<()>> = OnceLock::new();
    let ask = || {
        // SAFETY: all zeros is an empty set, and the size is the set's own.
        let pinned = unsafe {
            let mut one: libc::cpu_set_t = mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut one);
            libc::sched_setaffinity(0, mem::size_of_val(&one), &one)
        };
        if pinned != 0 {
            return Err(io::Error::last_os_error());
        }
        fastokens::fanout::threads();
        fastokens::Split::from_config(&json!({"String": " "}), "Isolated", false)
            .map(drop)
            .map_err(io::Error::other)
    };
    let kept = KEPT.get_or_init(|| {
        let asked = thread::Builder::new().spawn(ask)?.join();
        asked.unwrap_or_else(|_| Err(io::Error::other("it panicked")))
    });
    match kept {
        Ok(()) => Ok(()),
        Err(cause) => Err(failure(format!("keep it to one thread: {cause}"))),
    }
}
