//! Reads through `pread` on a pool of threads, where io_uring is missing or denied.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use crossbeam::channel::{Receiver, Sender, bounded};

use super::{Disk, PATIENCE, Read, Signal};
use crate::error::{Result, error};

pub(crate) struct PreadPool {
    /// `None` once closed, which ends the threads.
    requests: Option<Sender<Read>>,
    unstarted: Receiver<Read>,
    ended: Receiver<(Read, Result<()>)>,
    signal: Arc<Signal>,
    threads: Vec<JoinHandle<()>>,
}

impl PreadPool {
    /// Each thread calls `on_start` first.
    pub fn new(depth: usize, threads: usize, on_start: impl Fn() + Clone + Send + 'static) -> Result<Self> {
        let (requests, unstarted) = bounded::<Read>(depth);
        let (results, ended) = bounded(depth);
        let signal = Arc::new(Signal::new()?);
        let mut pool = Self { requests: Some(requests), unstarted, ended, signal, threads: Vec::new() };
        for _ in 0..threads.min(depth) {
            let (reads, results, signal) = (pool.unstarted.clone(), results.clone(), pool.signal.clone());
            let on_start = on_start.clone();
            let serve = move || {
                on_start();
                for mut read in reads {
                    let outcome = read.run();
                    // There is room for every read, so this fails only after the pool gave up on us.
                    let _ = results.send((read, outcome));
                    signal.raise();
                }
            };
            let spawned = thread::Builder::new().name("us-pread".into()).spawn(serve);
            pool.threads.push(
                spawned.map_err(|cause| error!(Io, "cannot start a thread of io.pread_threads: {cause}"))?,
            );
        }
        Ok(pool)
    }
}

impl Disk for PreadPool {
    fn start(&mut self, read: Read) {
        let sent = self.requests.as_ref().is_some_and(|requests| requests.try_send(read).is_ok());
        assert!(sent, "the pool is open and has room for every read in flight");
    }

    fn advance(&mut self, ended: &mut Vec<(Read, Result<()>)>) -> Result<()> {
        self.signal.clear();
        ended.extend(self.ended.try_iter());
        Ok(())
    }

    fn ready(&self) -> BorrowedFd<'_> {
        self.signal.fd()
    }

    fn close(&mut self) -> Result<()> {
        if self.requests.take().is_none() {
            return Ok(());
        }
        self.unstarted.try_iter().for_each(drop);
        let deadline = Instant::now() + PATIENCE;
        // The channel disconnects when the last thread has finished.
        let ending = loop {
            if let Err(ending) = self.ended.recv_deadline(deadline) {
                break ending;
            }
        };
        if ending.is_timeout() {
            return Err(error!(
                Io,
                "a read did not end within {PATIENCE:?}; its thread and buffer are leaked"
            ));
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
