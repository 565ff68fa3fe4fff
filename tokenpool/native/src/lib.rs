//! The C entry points of package native; native.h declares them.
//!
//! No panic leaves an entry point. Each pointer argument is valid until the call's reply is
//! taken, which is all that `'static` means here, and each reply is freed by `warmpath_free`.

// native.h states each function's contract.
#![allow(clippy::missing_safety_doc)]

mod anthropic;
mod builtin;
mod convert;
mod data;
mod deepseek;
mod deepseek_v32;
mod deepseek_v4;
mod encode;
mod fast;
mod filters;
mod format;
mod harmony;
mod harmony_responses;
mod harmony_tools;
mod json;
mod kimi;
mod messages;
mod methods;
mod python;
mod request;
mod responses;
mod responses_tools;
mod template;
mod thread;

use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;
use std::{ptr, slice};

use binding::UnifiedTokenizer;

use fast::Fast;
use request::{Api, Prompt, Renderer};
use thread::Thread;

/// Why a call failed. The values are those of native.h.
#[derive(Clone, Copy)]
pub enum Kind {
    BadRequest = 1,
    Unsupported = 2,
    Template = 3,
    NoTemplate = 4,
    Tokenizer = 5,
}

pub struct Failure(Kind, String);

impl Kind {
    fn with(self, message: impl ToString) -> Failure {
        Failure(self, message.to_string())
    }
}

type Outcome<T> = Result<T, Failure>;

/// A vector that the caller reads in place and hands back.
#[repr(C)]
pub struct Array<T> {
    data: *mut T,
    len: usize,
    cap: usize,
}

// SAFETY: an array owns its items, as the vector did.
unsafe impl<T: Send> Send for Array<T> {}

impl<T> From<Vec<T>> for Array<T> {
    fn from(items: Vec<T>) -> Self {
        // An empty vector has a made-up address, which Go's stack scan would reject.
        if items.is_empty() {
            return Array::default();
        }
        let mut items = std::mem::ManuallyDrop::new(items);
        Array {
            data: items.as_mut_ptr(),
            len: items.len(),
            cap: items.capacity(),
        }
    }
}

impl<T> Default for Array<T> {
    fn default() -> Self {
        Array {
            data: ptr::null_mut(),
            len: 0,
            cap: 0,
        }
    }
}

impl<T> Drop for Array<T> {
    fn drop(&mut self) {
        if !self.data.is_null() {
            // SAFETY: the parts came from a vector, in `from`.
            drop(unsafe { Vec::from_raw_parts(self.data, self.len, self.cap) });
        }
    }
}

/// The result of any entry point. After a failure, `text` is the message.
#[repr(C)]
#[derive(Default)]
pub struct Reply {
    failure: u32,
    pending: bool,
    text: Array<u8>,
    ids: Array<u32>,
    ends: Array<usize>,
    breaks: Array<usize>,
    renderer: Option<Box<Renderer>>,
    fast: Option<Box<Fast>>,
    thread: Option<Box<Thread>>,
    thread_id: i32,
    exact_bytes: usize,
    media: usize,
    keep_tokens: isize,
    keep_side: u8,
    add_special_tokens: bool,
}

impl From<Prompt> for Reply {
    fn from(prompt: Prompt) -> Self {
        Reply {
            exact_bytes: prompt.exact_bytes.unwrap_or(prompt.text.len()),
            text: prompt.text.into_bytes().into(),
            ids: prompt.ids.into(),
            ends: prompt.ends.into(),
            breaks: prompt.breaks.into(),
            media: prompt.media,
            keep_tokens: prompt.keep_tokens,
            keep_side: prompt.keep_side,
            add_special_tokens: prompt.add_special_tokens,
            ..Reply::default()
        }
    }
}

/// Runs `call`, and reports a panic as a failure of the kind `on_panic`.
fn guarded(on_panic: Kind, call: impl FnOnce() -> Outcome<Reply>) -> Reply {
    static SETUP: Once = Once::new();
    SETUP.call_once(|| {
        // A panic's message may quote a prompt, so it must not reach the log.
        panic::set_hook(Box::new(|_| {}));
        // The library's own thread pool would escape the workers' CPUs and priority.
        binding::set_parallelism(false);
    });
    let outcome = panic::catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|_| Err(on_panic.with("the library panicked")));
    outcome.unwrap_or_else(|Failure(kind, message)| Reply {
        failure: kind as u32,
        text: message.into_bytes().into(),
        ..Reply::default()
    })
}

/// Like `guarded`, but only starts the call if there is a thread for it.
fn guarded_on(
    thread: Option<&Thread>,
    on_panic: Kind,
    call: impl FnOnce() -> Outcome<Reply> + Send + 'static,
) -> Reply {
    let Some(thread) = thread else {
        return guarded(on_panic, call);
    };
    guarded(on_panic, || {
        match thread.start(Box::new(move || guarded(on_panic, call))) {
            true => Ok(pending()),
            false => Err(Kind::Tokenizer.with("the thread has ended")),
        }
    })
}

fn pending() -> Reply {
    Reply {
        pending: true,
        ..Reply::default()
    }
}

unsafe fn items<'a, T>(data: *const T, len: usize) -> &'a [T] {
    if len == 0 {
        return &[];
    }
    slice::from_raw_parts(data, len)
}

#[no_mangle]
pub extern "C" fn warmpath_free(reply: Reply) {
    drop(reply);
}

#[no_mangle]
pub unsafe extern "C" fn warmpath_check_tokenizer(json: *const u8, len: usize) -> Reply {
    guarded(Kind::Tokenizer, || {
        encode::check(items(json, len))?;
        Ok(Reply::default())
    })
}

#[no_mangle]
pub unsafe extern "C" fn warmpath_prepare_tokenizer(
    tokenizer: &mut UnifiedTokenizer,
    options: *const u8,
    len: usize,
) -> Reply {
    guarded(Kind::Tokenizer, || {
        let pipeline = encode::prepare(tokenizer, items(options, len))?;
        Ok(Reply {
            text: pipeline.into_bytes().into(),
            ..Reply::default()
        })
    })
}

#[no_mangle]
pub extern "C" fn warmpath_new_fast(tokenizer: &UnifiedTokenizer) -> Reply {
    guarded(Kind::Tokenizer, || {
        let fast = Fast::new(tokenizer)?;
        Ok(Reply {
            text: fast.trial_text(tokenizer)?.into_bytes().into(),
            fast: Some(Box::new(fast)),
            ..Reply::default()
        })
    })
}

#[no_mangle]
pub extern "C" fn warmpath_new_thread(done: libc::c_int) -> Reply {
    guarded(Kind::Tokenizer, || {
        let thread = Thread::spawn(done)
            .map_err(|cause| Kind::Tokenizer.with(format!("start a thread: {cause}")))?;
        Ok(Reply {
            thread_id: thread.id,
            thread: Some(Box::new(thread)),
            ..Reply::default()
        })
    })
}

#[no_mangle]
pub extern "C" fn warmpath_take_reply(thread: &Thread) -> Reply {
    thread.take_reply().unwrap_or_else(pending)
}

#[no_mangle]
pub unsafe extern "C" fn warmpath_encode(
    thread: Option<&Thread>,
    tokenizer: Option<&'static UnifiedTokenizer>,
    fast: Option<&'static Fast>,
    texts: *const u8,
    len: usize,
    lengths: *const usize,
    count: usize,
    add_special_tokens: bool,
) -> Reply {
    let (texts, lengths) = (items(texts, len), items(lengths, count));
    guarded_on(thread, Kind::Tokenizer, move || {
        encode::each(tokenizer, fast, texts, lengths, add_special_tokens)
    })
}

#[no_mangle]
pub unsafe extern "C" fn warmpath_new_renderer(settings: *const u8, len: usize) -> Reply {
    guarded(Kind::Template, || {
        Ok(Reply {
            renderer: Some(Box::new(Renderer::new(items(settings, len))?)),
            ..Reply::default()
        })
    })
}

#[no_mangle]
pub unsafe extern "C" fn warmpath_render_chat(
    thread: Option<&Thread>,
    renderer: &'static Renderer,
    api: Api,
    body: *const u8,
    len: usize,
) -> Reply {
    let body = items(body, len);
    guarded_on(thread, Kind::Template, move || {
        Ok(renderer.read(api, body)?.into())
    })
}

#[no_mangle]
pub unsafe extern "C" fn warmpath_read_completion(
    thread: Option<&Thread>,
    renderer: &'static Renderer,
    body: *const u8,
    len: usize,
) -> Reply {
    let body = items(body, len);
    guarded_on(thread, Kind::BadRequest, move || {
        Ok(request::completion(body, renderer.format)?.into())
    })
}
