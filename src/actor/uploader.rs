//! Moves experts into their slots, and rows to a GPU. Staging goes back only after the device has
//! finished with it.

use std::sync::Arc;

use tracing::{Span, debug_span};

use super::{Actor, Backlog, Batch, Catalog, Fill, Outbox, Wait, Workspace};
use crate::checkpoint::Table;
use crate::device::{Cargo, Link, RowTransfer, Target, Transfer};
use crate::error::Result;
use crate::request::Priority;

pub(crate) enum Upload {
    Rows(Batch),
    Expert(Fill),
}

impl Upload {
    fn priority(&self) -> Priority {
        match self {
            Self::Rows(batch) => batch.job().priority,
            Self::Expert(fill) => fill.priority,
        }
    }

    fn span(&self) -> &Span {
        match self {
            Self::Rows(batch) => &batch.part.span,
            Self::Expert(fill) => &fill.load.span,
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
    upload: Upload,
    catalog: Arc<Catalog>,
}

impl Cargo for Shipment {
    fn transfer(&mut self) -> Transfer<'_> {
        match &mut self.upload {
            Upload::Expert(Fill { load, planes, .. }) => {
                Transfer::Planes { staging: &load.staging, staged_at: &load.layout.staged_at, slot: planes }
            }
            Upload::Rows(Batch { space, part }) => Transfer::Rows(RowTransfer {
                index_at: Workspace::index_offset(
                    &self.catalog.checkpoint.tables()[part.table],
                    space.wanted.len(),
                ),
                staging: &space.staging,
                pinned_rows: self.catalog.resident.rows(part.table),
                mirror: space.mirror.as_mut().expect("only an engine on a GPU accepts device buffers"),
                tile: &mut part.tile,
                table: part.table,
                heads: part.order.columns(),
                dtype: part.order.dtype,
            }),
        }
    }

    fn priority(&self) -> Priority {
        self.upload.priority()
    }
}

impl Uploader {
    /// `capacity` is the number of transfers that may run at once.
    pub fn new(catalog: Arc<Catalog>, target: &Target, capacity: usize, tables: &[Table]) -> Result<Self> {
        let link = target.link(capacity, tables)?;
        Ok(Self { catalog, link, waiting: Backlog::new(), in_flight: 0, ended: Vec::with_capacity(capacity) })
    }
}

impl Actor for Uploader {
    type Input = Upload;

    fn receive(&mut self, upload: Upload) {
        self.waiting.push(upload.priority(), upload);
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let next = if self.link.has_room() { self.waiting.pop() } else { None };
        let mut progressed = next.is_some();
        match next {
            Some(Upload::Rows(batch)) if batch.job().is_abandoned() => batch.retire(outbox),
            Some(upload) => {
                let stage = debug_span!(parent: upload.span(), "upload");
                let _entered = stage.clone().entered();
                self.in_flight += 1;
                self.link.start(Shipment { _stage: stage, upload, catalog: self.catalog.clone() });
            }
            None => {}
        }
        if self.in_flight > 0 {
            progressed |= self.link.advance(&mut self.ended);
        }
        self.in_flight -= self.ended.len();
        for (shipment, outcome) in self.ended.drain(..) {
            match (shipment.upload, outcome) {
                (Upload::Expert(fill), outcome) => fill.end(outcome, outbox),
                (Upload::Rows(batch), Ok(())) => batch.finish(outbox),
                (Upload::Rows(batch), Err(error)) => {
                    batch.job().fail(error);
                    batch.retire(outbox);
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
