//! Moves experts into their slots, and rows to a GPU. Staging goes back only after the device has
//! finished with it.

use std::sync::Arc;

use tracing::{Span, debug_span};

use super::batch::Part;
use super::{
    Actor, Backlog, Batch, Catalog, Fill, HasherMessage, Message, Outbox, Output, Urgency, Wait, Workspace,
};
use crate::checkpoint::Table;
use crate::config::Role;
use crate::device::{Cargo, Link, RowTransfer, Target, Transfer};
use crate::error::Result;
use crate::profile::Clock;

pub(crate) enum Upload {
    Rows(Batch),
    Expert(Fill),
}

impl Upload {
    fn urgency(&self) -> Urgency {
        match self {
            Self::Rows(batch) => batch.job().urgency,
            Self::Expert(fill) => fill.urgency,
        }
    }
}

pub(crate) struct Uploader {
    catalog: Arc<Catalog>,
    link: Box<dyn Link<Shipment>>,
    waiting: Backlog<Upload>,
    in_flight: usize,
    ended: Vec<(Shipment, Result<()>)>,
}

struct Shipment {
    _stage: Span,
    clock: Clock,
    is_urgent: bool,
    contents: Contents,
    catalog: Arc<Catalog>,
}

enum Contents {
    Expert(Fill),
    /// The part is gone once the host's stream can be left to wait for the rows.
    Rows {
        space: Box<Workspace>,
        index_at: usize,
        part: Option<Box<Part>>,
    },
}

impl Cargo for Shipment {
    fn transfer(&mut self) -> Transfer<'_> {
        match &mut self.contents {
            Contents::Expert(Fill { load, planes, .. }) => {
                Transfer::Planes { staging: &load.staging, staged_at: &load.layout.staged_at, slot: planes }
            }
            Contents::Rows { space, index_at, part } => {
                let Some(Part { output: Output::Tile(tile), order, table, job, .. }) = part.as_deref_mut()
                else {
                    unreachable!("only a batch with a tile is uploaded, and only once")
                };
                Transfer::Rows(RowTransfer {
                    staging: &space.staging,
                    index_at: *index_at,
                    pinned_rows: self.catalog.resident.rows(*table),
                    mirror: space.mirror.as_mut().expect("only an engine on a GPU accepts device buffers"),
                    tile,
                    table: *table,
                    heads: order.columns(),
                    dtype: order.dtype,
                    order: job.stream_order.as_ref(),
                })
            }
        }
    }

    fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    fn enqueued(&mut self) {
        let ends_early =
            |part: &mut Box<Part>| part.job.stream_order.as_ref().is_some_and(|order| order.completes_early);
        if let Contents::Rows { part, .. } = &mut self.contents
            && let Some(part) = part.take_if(ends_early)
        {
            part.job.finish(part.lines);
        }
    }
}

impl Uploader {
    /// `capacity` is the number of transfers that may run at once.
    pub fn new(catalog: Arc<Catalog>, target: &Target, capacity: usize, tables: &[Table]) -> Result<Self> {
        let link = target.link(capacity, tables)?;
        Ok(Self { catalog, link, waiting: Backlog::new(), in_flight: 0, ended: Vec::with_capacity(capacity) })
    }

    fn start(&mut self, upload: Upload) {
        let is_urgent = upload.urgency() == Urgency::Decode;
        let mut clock = match &upload {
            Upload::Expert(fill) => fill.load.clock,
            Upload::Rows(batch) => batch.part.clock,
        };
        clock.start();
        let (stage, contents) = match upload {
            Upload::Expert(fill) => (debug_span!(parent: &fill.load.span, "upload"), Contents::Expert(fill)),
            Upload::Rows(batch) => {
                let index_at = batch.index_offset(&self.catalog.checkpoint.tables()[batch.part.table]);
                let stage = debug_span!(parent: &batch.part.span, "upload");
                (stage, Contents::Rows { space: batch.space, index_at, part: Some(batch.part) })
            }
        };
        let _entered = stage.clone().entered();
        self.in_flight += 1;
        self.link.start(Shipment {
            _stage: stage,
            clock,
            is_urgent,
            contents,
            catalog: self.catalog.clone(),
        });
    }
}

impl Actor for Uploader {
    type Input = Upload;

    fn receive(&mut self, upload: Upload) {
        self.waiting.push(upload.urgency(), upload);
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let next = if self.link.has_room() { self.waiting.pop() } else { None };
        let mut progressed = next.is_some();
        match next {
            Some(Upload::Rows(batch)) if batch.job().is_abandoned() => batch.retire(outbox),
            Some(upload) => self.start(upload),
            None => {}
        }
        if self.in_flight > 0 {
            progressed |= self.link.advance(&mut self.ended);
        }
        self.in_flight -= self.ended.len();
        for (mut shipment, outcome) in self.ended.drain(..) {
            shipment.clock.stop(Role::Uploader, &self.catalog.profiler);
            match (shipment.contents, outcome) {
                (Contents::Expert(fill), outcome) => fill.end(outcome, outbox),
                (Contents::Rows { space, part: Some(part), .. }, Ok(())) => {
                    Batch { space, part }.finish(outbox)
                }
                (Contents::Rows { space, part: Some(part), .. }, Err(error)) => {
                    part.job.fail(error);
                    Batch { space, part }.retire(outbox);
                }
                // Its request has completed, so only the engine as a whole can still fail.
                (Contents::Rows { space, part: None, .. }, outcome) => {
                    outcome?;
                    outbox.send(Message::Hasher(HasherMessage::Returned(space)));
                }
            }
        }
        Ok(progressed)
    }

    fn waits_for(&self) -> Wait<'_> {
        if self.in_flight == 0 { Wait::Messages } else { Wait::Device }
    }

    fn unwind(&mut self) -> Result<()> {
        self.link.close()
    }
}
