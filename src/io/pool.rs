//! Reads through `pread` on a pool of threads, where io_uring is missing or denied.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded};

use super::{Disk, Read};
use crate::error::{Result, error};
use crate::sys::{EventFd, thread};
use crate::time::{Clock, Countdown};

pub(super) struct PreadPool {
    /// Both ends of each drive's queue. Closing empties this, which ends the threads.
    queues: Vec<(Sender<Read>, Receiver<Read>)>,
    ended: Receiver<(Read, Result<()>)>,
    /// Raised after each read that ends.
    ready: Arc<EventFd>,
    threads: Vec<JoinHandle<()>>,
    timeout: Duration,
    clock: Arc<dyn Clock>,
}

impl PreadPool {
    /// Each drive has its own `threads`, so that a slow one cannot occupy them all. Each calls `on_start` first.
    pub fn new(
        drives: usize,
        depth: usize,
        threads: usize,
        timeout: Duration,
        clock: Arc<dyn Clock>,
        on_start: impl Fn() + Clone + Send + 'static,
    ) -> Result<Self> {
        let queues = (0..drives).map(|_| bounded::<Read>(depth)).collect();
        let (results, ended) = bounded(drives * depth);
        let ready = Arc::new(EventFd::new()?);
        let mut pool = Self { queues, ended, ready, threads: Vec::new(), timeout, clock };
        for drive in (0..drives).cycle().take(drives * threads.min(depth)) {
            let reads = pool.queues[drive].1.clone();
            let thread_results = results.clone();
            let ready = pool.ready.clone();
            let on_start = on_start.clone();
            let serve = move || {
                on_start();
                for mut read in reads {
                    let outcome = read.run();
                    // There is room for every read, so this fails only after the pool gave up on us.
                    let _ = thread_results.send((read, outcome));
                    ready.raise();
                }
            };
            match thread::spawn("us-pread", serve) {
                Ok(thread) => pool.threads.push(thread),
                Err(cause) => {
                    // The pool's drop waits until no sender is left.
                    drop(results);
                    return Err(
                        error!(Io, "cannot start a thread of io.pread_threads: {cause}").caused_by(&cause)
                    );
                }
            }
        }
        Ok(pool)
    }
}

impl Disk for PreadPool {
    fn start(&mut self, read: Read) {
        let sent = self.queues.get(read.drive()).is_some_and(|(queue, _)| queue.try_send(read).is_ok());
        assert!(sent, "the pool is open and has room for every read in flight");
    }

    fn advance(&mut self, ended: &mut Vec<(Read, Result<()>)>) -> Result<()> {
        self.ready.clear();
        ended.extend(self.ended.try_iter());
        Ok(())
    }

    fn ready(&self) -> BorrowedFd<'_> {
        self.ready.fd()
    }

    fn close(&mut self) -> Result<()> {
        if self.queues.is_empty() {
            return Ok(());
        }
        for (_, unstarted) in self.queues.drain(..) {
            unstarted.try_iter().for_each(drop);
        }
        let timeout = self.timeout;
        let mut countdown = Countdown::new(&*self.clock, timeout);
        loop {
            let Some(wait) = countdown.next_wait() else {
                return Err(error!(
                    Io,
                    "a read did not end within {timeout:?}; its thread and buffer are leaked"
                ));
            };
            // The channel disconnects when the last thread has finished.
            if let Err(RecvTimeoutError::Disconnected) = self.ended.recv_timeout(wait) {
                break;
            }
        }
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
        Ok(())
    }
}

impl Drop for PreadPool {
    fn drop(&mut self) {
        // An explicit `close` has already reported any failure.
        let _ = self.close();
    }
}
