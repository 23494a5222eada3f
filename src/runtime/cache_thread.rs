//! The thread that writes the disk cache. It is no actor: no request passes through it, or waits for it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::scheduler::{Scheduler, Thread, Wakeup};
use crate::disk_cache::Writer;
use crate::error::{Result, error, panic_message};
use crate::lock::lock;
use crate::sys::affinity::Affinity;
use crate::time::{Clock, Countdown};

pub(crate) struct CacheThread {
    wakeup: Arc<dyn Wakeup>,
    is_closing: Arc<AtomicBool>,
    clock: Arc<dyn Clock>,
    /// How long closing waits for the last writes.
    timeout: Duration,
    /// The thread, or what joining it gave.
    state: Mutex<Result<Option<Box<dyn Thread>>>>,
}

impl CacheThread {
    /// Whoever queues records wakes it through `wakeup`.
    pub fn start(
        mut writer: Writer,
        wakeup: Arc<dyn Wakeup>,
        scheduler: &dyn Scheduler,
        clock: Arc<dyn Clock>,
        timeout: Duration,
    ) -> Result<Self> {
        let is_closing = Arc::new(AtomicBool::new(false));
        let write = {
            let (wakeup, is_closing, clock) = (wakeup.clone(), is_closing.clone(), clock.clone());
            move || loop {
                let is_closing = is_closing.load(Ordering::Acquire);
                match writer.step(clock.now(), is_closing) {
                    None if is_closing => return,
                    Some(Duration::ZERO) => {}
                    timeout => wakeup.sleep(None, timeout),
                }
            }
        };
        let body = move || {
            if let Err(panic) = catch_unwind(AssertUnwindSafe(write)) {
                tracing::error!("the disk cache's writer panicked: {}", panic_message(&*panic));
            }
        };
        let thread =
            scheduler.spawn("us-disk-cache", Affinity::Inherited, Box::new(body), &mut Vec::new())?;
        Ok(Self { wakeup, is_closing, clock, timeout, state: Mutex::new(Ok(Some(thread))) })
    }

    /// Writes what is queued, and ends the thread. Call it once the actors have stopped.
    pub fn join(&self) -> Result<()> {
        let mut state = lock(&self.state);
        let Some(thread) = state.as_mut().map_err(|leak| leak.clone())?.take() else { return Ok(()) };
        self.is_closing.store(true, Ordering::Release);
        self.wakeup.wake();
        let timeout = self.timeout;
        if thread.join(&mut Countdown::new(&*self.clock, timeout)) {
            return Ok(());
        }
        let leak =
            error!(Io, "the disk cache was not written within {timeout:?}; its thread and memory are leaked");
        tracing::error!("{leak}");
        *state = Err(leak.clone());
        Err(leak)
    }
}

impl Drop for CacheThread {
    fn drop(&mut self) {
        // Any leak has been logged.
        let _ = self.join();
    }
}
