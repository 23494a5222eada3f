//! An admitted request. Whatever works for it holds it, and its drop is its completion.
//!
//! That gives exactly one completion, after the last write, on every path: success, failure,
//! cancellation, panic and shutdown.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use super::{Grant, Urgency};
use crate::device::StreamSync;
use crate::error::{Error, Result, error};
use crate::memory::Buffer;
use crate::request::CancelToken;

/// Where completions go.
pub(crate) trait JobSink: Send + Sync {
    fn complete(&self, finished: Finished);
    /// Why work that neither failed nor was cancelled has been dropped.
    fn stop_cause(&self) -> Error;
}

/// A request's place in one of the application's streams.
pub(crate) struct OnStream {
    pub sync: Box<dyn StreamSync>,
    /// Whether the request completes as soon as its writes are enqueued. That is safe only if the destination
    /// is the application's own memory, which it has promised to keep until the stream has passed them.
    pub completes_early: bool,
}

pub(crate) struct Finished {
    pub ticket: u64,
    pub outcome: Result<()>,
    /// `None` also if it was leaked, because the device may still write to it.
    pub destination: Option<Buffer>,
    pub grant: Option<Grant>,
    pub on_stream: Option<OnStream>,
}

pub(crate) struct Job {
    pub ticket: u64,
    pub urgency: Urgency,
    pub on_stream: Option<OnStream>,
    cancel: Option<CancelToken>,
    /// Units of work that must still succeed: one for each position and table, or one for an acquire.
    unfinished: AtomicUsize,
    first_error: OnceLock<Error>,
    /// An empty window that grows back into the destination once the tiles are gone.
    destination: Option<Buffer>,
    grant: OnceLock<Grant>,
    sink: Arc<dyn JobSink>,
}

impl Job {
    pub fn new(
        ticket: u64,
        urgency: Urgency,
        cancel: Option<CancelToken>,
        units: usize,
        destination: Option<&mut Buffer>,
        sink: Arc<dyn JobSink>,
    ) -> Self {
        Self {
            ticket,
            urgency,
            on_stream: None,
            cancel,
            unfinished: AtomicUsize::new(units),
            first_error: OnceLock::new(),
            destination: destination.map(|buffer| buffer.split_to(0)),
            grant: OnceLock::new(),
            sink,
        }
    }

    /// Whether more work on it would be wasted. Once true, it stays true.
    pub fn is_abandoned(&self) -> bool {
        self.first_error.get().is_some() || self.is_cancelled()
    }

    fn is_cancelled(&self) -> bool {
        self.cancel.as_ref().is_some_and(CancelToken::is_cancelled)
    }

    pub fn fail(&self, error: Error) {
        self.first_error.get_or_init(|| error);
    }

    pub fn finish(&self, units: usize) {
        self.unfinished.fetch_sub(units, Ordering::Relaxed);
    }

    pub fn grant(&self, grant: Grant) {
        self.grant.get_or_init(|| grant);
        self.finish(1);
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let outcome = match self.first_error.take() {
            Some(error) => Err(error),
            None if *self.unfinished.get_mut() == 0 => Ok(()),
            None if self.is_cancelled() => Err(error!(Cancelled, "the request was cancelled")),
            None => Err(self.sink.stop_cause()),
        };
        let mut destination = self.destination.take();
        if let Some(buffer) = &mut destination
            && !buffer.reclaim()
        {
            destination = None;
        }
        self.sink.complete(Finished {
            ticket: self.ticket,
            outcome,
            destination,
            grant: self.grant.take(),
            on_stream: self.on_stream.take(),
        });
    }
}
