//! A thread that Go's scheduler knows nothing of.
//!
//! A Go thread of low priority would hold up other goroutines, and every garbage collection,
//! whenever the kernel kept it waiting. So would, for a while, a goroutine that waited in a C call.
//! A call is therefore only started from Go, and its end is announced on an eventfd.

use std::os::fd::RawFd;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{Builder, JoinHandle};
use std::{io, mem, ptr};

use crate::{fast, Reply};

/// What top and ps show.
const NAME: &str = "wp-tokenizer";
const STACK_BYTES: usize = 8 << 20;

/// It must not panic.
pub type Call = Box<dyn FnOnce() -> Reply + Send>;

pub struct Thread {
    calls: Option<SyncSender<Call>>,
    replies: Receiver<Reply>,
    handle: Option<JoinHandle<()>>,
    pub id: libc::pid_t,
}

impl Thread {
    /// `done` must stay open for as long as the thread lives.
    pub fn spawn(done: RawFd) -> io::Result<Thread> {
        let (calls, waiting) = mpsc::sync_channel::<Call>(1);
        let (answer, replies) = mpsc::sync_channel(1);
        let builder = Builder::new().name(NAME.into()).stack_size(STACK_BYTES);
        let handle = builder.spawn(move || {
            // SAFETY: plain system calls. Signals are left to Go's threads.
            let thread_id = unsafe {
                let mut all = mem::zeroed();
                libc::sigfillset(&mut all);
                libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut());
                libc::gettid()
            };
            // The receiver outlives this thread, so no send fails.
            let _ = answer.send(Reply {
                thread_id,
                ..Reply::default()
            });
            for call in waiting {
                let _ = answer.send(call());
                // SAFETY: a plain system call. It fails only if the counter overflows.
                unsafe { libc::eventfd_write(done, 1) };
                fast::trim_caches();
            }
        })?;
        Ok(Thread {
            id: replies.recv().map_err(io::Error::other)?.thread_id,
            calls: Some(calls),
            replies,
            handle: Some(handle),
        })
    }

    /// Starts a call, and reports whether the thread took it. The last one's reply must have been taken.
    pub fn start(&self, call: Call) -> bool {
        (self.calls.as_ref()).is_some_and(|calls| calls.try_send(call).is_ok())
    }

    pub fn take_reply(&self) -> Option<Reply> {
        self.replies.try_recv().ok()
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.calls = None;
        if let Some(handle) = self.handle.take() {
            let _ = handle.join();
        }
    }
}
