//! Reads JSON as Python's `json.loads` does.
//!
//! serde_json refuses NaN and lone surrogates, and turns `-0` and wide integers into floats,
//! which a template would then print differently.

use minijinja::Value;

use crate::data::{Dict, List};
use crate::{Failure, Kind, Outcome};

const MAX_DEPTH: usize = 128;
const BLOCK: usize = 32;

/// Fails with `BadRequest` where Python would, and with `Unsupported` at a limit of our own.
pub fn parse(text: &str) -> Outcome<Value> {
    let mut parser = Parser {
        text,
        at: 0,
        decoded: Vec::new(),
    };
    let value = parser.value(0)?;
    match parser.peek() {
        None => Ok(value),
        Some(_) => Err(parser.expected("the end")),
    }
}

struct Parser<'t> {
    text: &'t str,
    at: usize,
    /// Room for the string being read.
    decoded: Vec<u8>,
}

impl<'t> Parser<'t> {
    fn rest(&self) -> &'t [u8] {
        &self.text.as_bytes()[self.at..]
    }

    fn expected(&self, what: &str) -> Failure {
        Kind::BadRequest.with(format!("not JSON: expected {what} at byte {}", self.at))
    }

    fn skip(&mut self, wanted: impl Fn(&u8) -> bool) -> usize {
        let count = self.rest().iter().take_while(|b| wanted(b)).count();
        self.at += count;
        count
    }

    fn peek(&mut self) -> Option<u8> {
        self.skip(|b| matches!(b, b' ' | b'\t' | b'\n' | b'\r'));
        self.rest().first().copied()
    }

    fn take(&mut self, word: &str) -> bool {
        let found = self.rest().starts_with(word.as_bytes());
        self.at += if found { word.len() } else { 0 };
        found
    }

    fn take_mark(&mut self, mark: &str) -> bool {
        self.peek();
        self.take(mark)
    }

    fn value(&mut self, depth: usize) -> Outcome<Value> {
        if depth > MAX_DEPTH {
            return Err(Kind::Unsupported.with(format!("JSON is nested deeper than {MAX_DEPTH}")));
        }
        match self.peek() {
            Some(b'"') => self.string(),
            Some(b'[') => {
                let mut items = Vec::new();
                self.each("]", |parser| {
                    parser.value(depth + 1).map(|item| items.push(item))
                })?;
                Ok(List::value(items))
            }
            Some(b'{') => {
                let mut dict = Dict::default();
                self.each("}", |parser| {
                    let key = parser.key()?;
                    parser.value(depth + 1).map(|value| dict.set(key, value))
                })?;
                Ok(dict.value())
            }
            _ if self.take("true") => Ok(Value::from(true)),
            _ if self.take("false") => Ok(Value::from(false)),
            _ if self.take("null") => Ok(Value::from(())),
            _ if self.take("NaN") => Ok(Value::from(f64::NAN)),
            _ if self.take("Infinity") => Ok(Value::from(f64::INFINITY)),
            _ if self.take("-Infinity") => Ok(Value::from(f64::NEG_INFINITY)),
            _ => self.number(),
        }
    }

    /// Reads the members of the array or object that opens here.
    fn each(
        &mut self,
        close: &str,
        mut member: impl FnMut(&mut Self) -> Outcome<()>,
    ) -> Outcome<()> {
        self.at += 1;
        if self.take_mark(close) {
            return Ok(());
        }
        loop {
            member(self)?;
            if self.take_mark(close) {
                return Ok(());
            }
            if !self.take(",") {
                return Err(self.expected("a comma"));
            }
        }
    }

    fn key(&mut self) -> Outcome<Value> {
        if self.peek() != Some(b'"') {
            return Err(self.expected("a key"));
        }
        let key = self.string()?;
        if !self.take_mark(":") {
            return Err(self.expected("a colon"));
        }
        Ok(key)
    }

    fn digits(&mut self) -> Outcome<()> {
        match self.skip(u8::is_ascii_digit) {
            0 => Err(self.expected("a value")),
            _ => Ok(()),
        }
    }

    fn number(&mut self) -> Outcome<Value> {
        let start = self.at;
        self.take("-");
        if !self.take("0") {
            self.digits()?;
        }
        let integer_end = self.at;
        if self.take(".") {
            self.digits()?;
        }
        if self.take("e") || self.take("E") {
            let _ = self.take("+") || self.take("-");
            self.digits()?;
        }
        let text = &self.text[start..self.at];
        let number = if self.at == integer_end {
            (text.parse::<i64>().map(Value::from))
                .or_else(|_| text.parse::<i128>().map(Value::from))
                .ok()
        } else {
            text.parse::<f64>().map(Value::from).ok()
        };
        number.ok_or_else(|| Kind::Unsupported.with("an integer is wider than 128 bits"))
    }

    fn string(&mut self) -> Outcome<Value> {
        self.at += 1;
        let mut len = 0;
        loop {
            // Growing as needed keeps the buffer small enough for the CPU's first cache.
            if self.decoded.len() < len + 2 * BLOCK {
                self.decoded.resize(2 * (len + 2 * BLOCK), 0);
            }
            let (read, written) = decode_blocks(self.rest(), &mut self.decoded[len..]);
            self.at += read;
            len += written;
            let byte = match self.rest() {
                _ if self.decoded.len() < len + BLOCK => continue,
                [b'"', ..] => break,
                [b'\\', b'u', ..] => {
                    len += self
                        .unicode_escape()?
                        .encode_utf8(&mut self.decoded[len..])
                        .len();
                    continue;
                }
                [b'\\', letter, ..] => {
                    self.at += 1;
                    ESCAPES[usize::from(*letter)]
                }
                [byte, ..] if is_plain(byte) => *byte,
                _ => 0,
            };
            if byte == 0 {
                return Err(self.expected("text or a closing quote"));
            }
            self.decoded[len] = byte;
            self.at += 1;
            len += 1;
        }
        self.at += 1;
        // SAFETY: these are whole characters, and runs of a `str` that start and end at ASCII.
        Ok(Value::from(unsafe {
            std::str::from_utf8_unchecked(&self.decoded[..len])
        }))
    }

    fn code_unit(&self) -> Option<u16> {
        let digits = self.rest().strip_prefix(b"\\u")?.get(..4)?;
        let digit = |b: &u8| char::from(*b).to_digit(16);
        digits
            .iter()
            .try_fold(0, |unit, b| Some(unit << 4 | digit(b)? as u16))
    }

    /// A lone surrogate becomes U+FFFD. Engines refuse one in a prompt, and ignore it elsewhere.
    fn unicode_escape(&mut self) -> Outcome<char> {
        let first = self
            .code_unit()
            .ok_or_else(|| self.expected("four hex digits"))?;
        self.at += 6;
        if let Some(c) = char::from_u32(first.into()) {
            return Ok(c);
        }
        match char::decode_utf16([first, self.code_unit().unwrap_or_default()]).next() {
            Some(Ok(c)) => {
                self.at += 6;
                Ok(c)
            }
            _ => Ok(char::REPLACEMENT_CHARACTER),
        }
    }
}

/// Decodes plain text and one-letter escapes while a whole block fits on both sides, and returns
/// the bytes read and written. Most of a warm request's time is spent here.
fn decode_blocks(input: &[u8], output: &mut [u8]) -> (usize, usize) {
    let (mut read, mut written) = (0, 0);
    while let (Some(from), Some(to)) = (
        input[read..].first_chunk(),
        output[written..].first_chunk_mut(),
    ) {
        *to = *from;
        // With a constant step, the next block needn't wait for this one's result.
        let Some(plain) = first_special(from) else {
            read += BLOCK;
            written += BLOCK;
            continue;
        };
        read += plain;
        written += plain;
        match input[read..] {
            [b'\\', letter, ..] if ESCAPES[usize::from(letter)] != 0 => {
                to[plain] = ESCAPES[usize::from(letter)]
            }
            _ => break,
        }
        read += 2;
        written += 1;
    }
    (read, written)
}

/// What each letter after a backslash stands for, or zero.
const ESCAPES: [u8; 256] = {
    let (letters, meanings) = (b"\"\\/bfnrt", b"\"\\/\x08\x0c\n\r\t");
    let mut table = [0; 256];
    let mut i = 0;
    while i < letters.len() {
        table[letters[i] as usize] = meanings[i];
        i += 1;
    }
    table
};

fn is_plain(byte: &u8) -> bool {
    !matches!(byte, b'"' | b'\\' | ..0x20)
}

#[cfg(target_arch = "x86_64")]
fn first_special(block: &[u8; BLOCK]) -> Option<usize> {
    use std::arch::x86_64::*;
    // SAFETY: every x86-64 has SSE2, and both loads lie within the block.
    let special = |offset: usize| unsafe {
        let bytes = _mm_loadu_si128(block.as_ptr().add(offset).cast());
        let equal = |byte: u8| _mm_cmpeq_epi8(bytes, _mm_set1_epi8(byte as i8));
        let control = _mm_cmpeq_epi8(_mm_min_epu8(bytes, _mm_set1_epi8(0x1f)), bytes);
        _mm_movemask_epi8(_mm_or_si128(
            _mm_or_si128(equal(b'"'), equal(b'\\')),
            control,
        )) as u32
    };
    let found = special(0) | special(16) << 16;
    (found != 0).then(|| found.trailing_zeros() as usize)
}

#[cfg(not(target_arch = "x86_64"))]
fn first_special(block: &[u8; BLOCK]) -> Option<usize> {
    block.iter().position(|byte| !is_plain(byte))
}
