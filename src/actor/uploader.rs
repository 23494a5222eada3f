//! Moves experts into their slots, and rows to an accelerator. Staging goes back only after the device has
//! finished with it.

use std::any::Any;
use std::sync::Arc;

use tracing::{Span, debug_span};

use super::batch::Part;
use super::{
    Actor, Batch, Fill, HasherMessage, Message, Outbox, Output, PriorityQueue, SharedState, Urgency, Wait,
    Workspace,
};
use crate::config::Role;
use crate::device::{CopyQueue, EndedTransfer, RowTransfer, Transfer, TransferOwner};
use crate::error::{Error, Result};
use crate::profile::StageTimer;

pub(crate) enum UploaderMessage {
    Rows(Batch),
    Expert(Fill),
}

impl UploaderMessage {
    fn urgency(&self) -> Urgency {
        match self {
            Self::Rows(batch) => batch.job().urgency,
            Self::Expert(fill) => fill.urgency,
        }
    }
}

pub(crate) struct Uploader {
    shared: Arc<SharedState>,
    copy_queue: Box<dyn CopyQueue>,
    waiting: PriorityQueue<UploaderMessage>,
    in_flight: usize,
    ended: Vec<EndedTransfer>,
}

/// A batch or an expert while the copy queue has it.
struct Upload {
    _span: Span,
    timer: StageTimer,
    is_urgent: bool,
    contents: Contents,
    shared: Arc<SharedState>,
}

enum Contents {
    Expert(Fill),
    Rows {
        workspace: Box<Workspace>,
        index_at: usize,
        /// `None` if the request has [completed early](super::OnStream::completes_early).
        part: Option<Box<Part>>,
    },
}

impl TransferOwner for Upload {
    fn transfer(&mut self) -> Transfer<'_> {
        match &mut self.contents {
            Contents::Expert(Fill { load, planes, .. }) => Transfer::Planes {
                staging: &load.buffers[0],
                staged_at: &load.layout.staged_at,
                slot: planes,
            },
            Contents::Rows { workspace, index_at, part } => {
                let Some(Part { output: Output::Tile(tile), request, table, job, .. }) = part.as_deref_mut()
                else {
                    unreachable!("only a batch with a tile is uploaded, and only once")
                };
                let device_staging = workspace.device_staging.as_mut();
                Transfer::Rows(RowTransfer {
                    staging: &workspace.staging,
                    index_at: *index_at,
                    pinned_rows: self.shared.resident.rows(*table),
                    device_staging: device_staging.expect("only an engine on a GPU accepts device buffers"),
                    tile,
                    table: *table,
                    heads: request.columns(),
                    dtype: request.dtype,
                    stream_sync: job.on_stream.as_ref().map(|on_stream| &*on_stream.sync),
                })
            }
        }
    }

    fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    fn on_enqueued(&mut self) {
        let completes_early = |part: &mut Box<Part>| {
            part.job.on_stream.as_ref().is_some_and(|on_stream| on_stream.completes_early)
        };
        if let Contents::Rows { part, .. } = &mut self.contents
            && let Some(part) = part.take_if(completes_early)
        {
            part.job.finish(part.positions);
        }
    }

    fn leak(self: Box<Self>, cause: Error) {
        match self.contents {
            // The lease-keeper has its acquires, and ends them.
            Contents::Expert(Fill { load, planes, .. }) => {
                std::mem::forget(load.buffers);
                std::mem::forget(planes);
            }
            Contents::Rows { workspace, part, .. } => {
                std::mem::forget(workspace);
                // The kernel may be reading a pinned table.
                std::mem::forget(self.shared);
                if let Some(part) = part {
                    // The leaked tile keeps the destination alive, and out of the completion.
                    std::mem::forget(part.output);
                    part.job.fail(cause);
                }
            }
        }
    }
}

impl Contents {
    /// Passes them on after their transfer. An error stops the engine.
    fn end(self, outcome: Result<()>, outbox: &dyn Outbox) -> Result<()> {
        match self {
            Self::Expert(fill) => fill.end(outcome, outbox),
            Self::Rows { workspace, part: Some(part), .. } => {
                let batch = Batch { workspace, part };
                match outcome {
                    Ok(()) => batch.finish(outbox),
                    Err(error) => {
                        batch.job().fail(error);
                        batch.end(outbox);
                    }
                }
            }
            Self::Rows { workspace, part: None, .. } => {
                // The request has completed already, so only the engine as a whole can still fail.
                outcome?;
                outbox.send(Message::Hasher(HasherMessage::Returned(workspace)));
            }
        }
        Ok(())
    }
}

impl Uploader {
    pub fn new(shared: Arc<SharedState>, copy_queue: Box<dyn CopyQueue>) -> Self {
        Self { shared, copy_queue, waiting: PriorityQueue::new(), in_flight: 0, ended: Vec::new() }
    }

    fn start(&mut self, message: UploaderMessage) {
        let is_urgent = message.urgency().is_decode();
        let (mut timer, parent) = match &message {
            UploaderMessage::Expert(fill) => (fill.load.timer, &fill.load.span),
            UploaderMessage::Rows(batch) => (batch.part.timer, &batch.part.span),
        };
        self.shared.profiler.start(&mut timer);
        let span = debug_span!(parent: parent, "upload");
        let contents = match message {
            UploaderMessage::Expert(fill) => Contents::Expert(fill),
            UploaderMessage::Rows(batch) => {
                let index_at = batch.index_offset(&self.shared.checkpoint.tables()[batch.part.table]);
                Contents::Rows { workspace: batch.workspace, index_at, part: Some(batch.part) }
            }
        };
        let _entered = span.clone().entered();
        self.in_flight += 1;
        let upload = Upload { _span: span, timer, is_urgent, contents, shared: self.shared.clone() };
        self.copy_queue.start(Box::new(upload));
    }
}

impl Actor for Uploader {
    type Input = UploaderMessage;

    fn receive(&mut self, message: UploaderMessage) {
        self.waiting.push(message.urgency(), message);
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let next = if self.copy_queue.has_room() { self.waiting.pop() } else { None };
        let mut progressed = next.is_some();
        match next {
            Some(UploaderMessage::Rows(batch)) if batch.job().is_abandoned() => batch.end(outbox),
            Some(message) => self.start(message),
            None => {}
        }
        if self.in_flight > 0 {
            progressed |= self.copy_queue.advance(&mut self.ended);
        }
        self.in_flight -= self.ended.len();
        for EndedTransfer { owner, outcome } in self.ended.drain(..) {
            let owner: Box<dyn Any> = owner;
            let mut upload: Upload = *owner.downcast().expect("the queue returns what it was given");
            self.shared.profiler.stop(&mut upload.timer, Role::Uploader);
            upload.contents.end(outcome, outbox)?;
        }
        Ok(progressed)
    }

    fn waits_for(&self) -> Wait<'_> {
        if self.in_flight == 0 { Wait::Messages } else { Wait::Device }
    }

    fn unwind(&mut self) -> Result<()> {
        self.copy_queue.close()
    }
}
