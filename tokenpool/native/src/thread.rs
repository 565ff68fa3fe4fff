//! A thread that Go's scheduler knows nothing of.
//!
//! A Go thread of low priority would hold up other goroutines, and every garbage collection,
//! whenever the kernel kept it waiting. A goroutine that waits here is in a C call, and holds up none.

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{Builder, JoinHandle};
use std::{io, mem, ptr};

use crate::Reply;

/// What top and ps show.
const NAME: &str = "wp-tokenizer";
const STACK_BYTES: usize = 8 << 20;

struct Call(*mut (dyn FnMut() + Send));

// SAFETY: the closure is Send, and `run` leaves it alone until the thread is done with it.
unsafe impl Send for Call {}

pub struct Thread {
    calls: Option<SyncSender<Call>>,
    done: Receiver<libc::pid_t>,
    handle: Option<JoinHandle<()>>,
    pub id: libc::pid_t,
}

impl Thread {
    pub fn spawn() -> io::Result<Thread> {
        let (calls, waiting) = mpsc::sync_channel::<Call>(1);
        let (report, done) = mpsc::sync_channel(1);
        let builder = Builder::new().name(NAME.into()).stack_size(STACK_BYTES);
        let handle = builder.spawn(move || {
            // SAFETY: plain system calls. Signals are left to Go's threads.
            let id = unsafe {
                let mut all = mem::zeroed();
                libc::sigfillset(&mut all);
                libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut());
                libc::gettid()
            };
            while let Ok(Call(call)) = report
                .send(id)
                .map_err(drop)
                .and_then(|()| waiting.recv().map_err(drop))
            {
                // SAFETY: `run` waits for the next report, so the closure is still there.
                unsafe { (*call)() };
            }
        })?;
        Ok(Thread {
            id: done.recv().map_err(io::Error::other)?,
            calls: Some(calls),
            done,
            handle: Some(handle),
        })
    }

    /// Runs `work`, which must not panic, and waits for it. It is None if the thread has died.
    pub fn run(&mut self, work: impl FnOnce() -> Reply + Send) -> Option<Reply> {
        let (mut work, mut reply) = (Some(work), None);
        let call: &mut (dyn FnMut() + Send) = &mut || reply = work.take().map(|work| work());
        // SAFETY: this only hides the closure's lifetime, which lasts until the report comes.
        let call =
            unsafe { mem::transmute::<&mut (dyn FnMut() + Send), *mut (dyn FnMut() + Send)>(call) };
        self.calls.as_ref()?.send(Call(call)).ok()?;
        self.done.recv().ok()?;
        reply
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
