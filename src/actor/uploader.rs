//! Moves experts into their slots, and rows to a GPU. Staging goes back only after the device has
//! finished with it.

use std::sync::Arc;

use tracing::{Span, debug_span};

use super::{Actor, Backlog, Batch, Catalog, Outbox, Wait, Work, Workspace};
use crate::checkpoint::{Checkpoint, Table};
use crate::device::{Cargo, Link, RowTransfer, Target, Transfer};
use crate::error::Result;
use crate::request::Priority;

pub(crate) struct Uploader {
    catalog: Arc<Catalog>,
    link: Box<dyn Link<Upload>>,
    waiting: Backlog<Work>,
    in_flight: usize,
    ended: Vec<(Upload, Result<()>)>,
}

struct Upload {
    _stage: Span,
    work: Work,
    checkpoint: Checkpoint,
}

impl Cargo for Upload {
    fn transfer(&mut self) -> Transfer<'_> {
        match &mut self.work {
            Work::Expert(load) => {
                Transfer::Planes { staging: &load.staging, reads: &load.reads, slot: &mut load.planes }
            }
            Work::Rows(Batch { space, part }) => Transfer::Rows(RowTransfer {
                index_at: Workspace::index_offset(&self.checkpoint.tables()[part.table], space.wanted.len()),
                staging: &space.staging,
                mirror: space.mirror.as_mut().expect("only an engine on a GPU accepts device buffers"),
                tile: &mut part.tile,
                table: part.table,
                heads: part.order.columns(),
                dtype: part.order.dtype,
            }),
        }
    }

    fn priority(&self) -> Priority {
        self.work.priority()
    }
}

impl Uploader {
    /// `capacity` is the number of batches and loads that exist.
    pub fn new(catalog: Arc<Catalog>, target: &Target, capacity: usize, tables: &[Table]) -> Result<Self> {
        let link = target.link(capacity, tables)?;
        Ok(Self { catalog, link, waiting: Backlog::new(), in_flight: 0, ended: Vec::with_capacity(capacity) })
    }
}

impl Actor for Uploader {
    type Input = Work;

    fn receive(&mut self, work: Work) {
        self.waiting.push(work.priority(), work);
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let next = self.waiting.pop();
        let started = next.is_some();
        match next {
            Some(Work::Rows(batch)) if batch.job().is_abandoned() => batch.retire(outbox),
            Some(work) => {
                let stage = debug_span!(parent: work.span(), "upload");
                let _entered = stage.clone().entered();
                self.in_flight += 1;
                self.link.start(Upload { _stage: stage, work, checkpoint: self.catalog.checkpoint.clone() });
            }
            None => {}
        }
        if self.in_flight > 0 {
            self.link.reap(&mut self.ended);
        }
        let ended = self.ended.len();
        self.in_flight -= ended;
        for (upload, outcome) in self.ended.drain(..) {
            match (upload.work, outcome) {
                (Work::Expert(load), outcome) => load.end(outcome, outbox),
                (Work::Rows(batch), Ok(())) => batch.finish(outbox),
                (Work::Rows(batch), Err(error)) => {
                    batch.job().fail(error);
                    batch.retire(outbox);
                }
            }
        }
        Ok(started || ended > 0)
    }

    fn waits_for(&self) -> Wait<'_> {
        if self.in_flight == 0 { Wait::Messages } else { Wait::Device }
    }

    fn unwind(&mut self) -> Result<()> {
        self.link.close()
    }
}
