//! Finds a batch's distinct rows. All heads of one order follow from one n-gram, so it compares
//! n-grams and computes row ids only for the distinct ones. A pinned table's rows cost nothing to
//! fetch again, so those go on as they are.

use std::sync::Arc;

use tracing::debug_span;

use super::{Actor, Backlog, Batch, Catalog, Input, Message, Outbox, Reading, Workspace};
use crate::device::BLANK_ROW;
use crate::error::Result;
use crate::io::plan::WantedRow;

pub(crate) struct Deduper {
    catalog: Arc<Catalog>,
    waiting: Backlog<Batch>,
}

impl Deduper {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog, waiting: Backlog::new() }
    }

    fn dedupe(&self, Batch { space, part }: &mut Batch, pinned: bool) {
        let _stage = debug_span!(parent: &part.span, "dedupe").entered();
        let Workspace { keys, wanted, index, .. } = &mut **space;
        let hash = &self.catalog.checkpoint.tables()[part.table].hash;
        let columns = part.order.columns();
        wanted.clear();
        index.clear();
        index.resize(part.tile.lines() * columns, BLANK_ROW);

        if !pinned {
            keys.sort_unstable_by_key(|key| (key.order, key.value));
        }
        for repeats in keys.chunk_by(|a, b| (a.order, a.value) == (b.order, b.value)) {
            let mut stage = |column: usize, row: u64| {
                let staged = if pinned { row as u32 } else { wanted.len() as u32 };
                if !pinned {
                    wanted.push(WantedRow { row, staged });
                }
                for key in repeats {
                    index[key.position as usize * columns + column] = staged;
                }
            };
            let key = repeats[0];
            match &part.order.input {
                Input::RowIds(_) => stage(0, key.value),
                Input::Tokens { heads, .. } => {
                    let of_order = hash.heads_of(key.order as usize);
                    for (column, &head) in
                        heads.iter().enumerate().filter(|(_, head)| of_order.contains(head))
                    {
                        stage(column, hash.row(head, key.value));
                    }
                }
            }
        }
        // Neighbours, and n-grams that collide on a row, then share a read.
        wanted.sort_unstable_by_key(|wanted| wanted.row);
    }
}

impl Actor for Deduper {
    type Input = Batch;

    fn receive(&mut self, batch: Batch) {
        self.waiting.push(batch.job().priority, batch);
    }

    fn step(&mut self, outbox: &dyn Outbox) -> Result<bool> {
        let Some(mut batch) = self.waiting.pop() else { return Ok(false) };
        if batch.job().is_abandoned() {
            batch.retire(outbox);
        } else {
            let pinned = self.catalog.resident.rows(batch.part.table).is_some();
            self.dedupe(&mut batch, pinned);
            outbox.send(if pinned { Message::Decoder(batch) } else { Message::Reader(Reading::Rows(batch)) });
        }
        Ok(true)
    }
}
