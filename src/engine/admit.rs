//! Checks a request in full, so that a bad one is refused before anything is written.

use super::Engine;
use crate::actor::{Input, RowOrder};
use crate::checkpoint::Table;
use crate::error::{Result, ensure, error};
use crate::hash::Context;
use crate::memory::Buffer;
use crate::request::{Acquire, Gather, Priority, Rows, Scheduling};

pub(super) struct CheckedRows<'a> {
    pub order: RowOrder,
    pub stride: usize,
    /// The least length of a destination.
    pub len: usize,
    pub priority: Priority,
    pub scheduling: Scheduling<'a>,
}

pub(super) struct CheckedAcquire {
    pub bank: usize,
    pub experts: Vec<u32>,
    pub priority: Priority,
}

impl Engine {
    fn tables(&self) -> Result<&[Table]> {
        let checkpoint = self.checkpoint();
        ensure!(
            self.config.rows.enabled,
            Request,
            "this engine serves no rows, because rows.enabled is false"
        );
        ensure!(
            !checkpoint.tables().is_empty(),
            Request,
            "this {} checkpoint has no n-gram table",
            checkpoint.family()
        );
        Ok(checkpoint.tables())
    }

    pub(super) fn check_gather<'a>(&self, gather: &Gather<'a>) -> Result<CheckedRows<'a>> {
        let all = self.tables()?;
        let tables = selection("table", gather.tables, all.len())?;
        // The tables of one checkpoint share their heads and vocabulary.
        let first = &all[tables[0]];
        let heads = selection("head", gather.heads, first.heads())?;
        let context = |(index, sequence)| {
            Context::new(sequence, first.vocab_size())
                .map_err(|cause| error!(Request, "sequence {index}: {cause}"))
        };
        let sequences: Vec<Context> =
            gather.sequences.iter().enumerate().map(context).collect::<Result<_>>()?;
        let positions = sequences.iter().map(Context::len).sum();
        let order =
            RowOrder { input: Input::Tokens { sequences, heads }, positions, tables, dtype: gather.dtype };
        self.lay_out(order, gather.stride, gather.scheduling)
    }

    pub(super) fn check_rows<'a>(&self, rows: &Rows<'a>) -> Result<CheckedRows<'a>> {
        let all = self.tables()?;
        let tables = selection("table", Some(&[rows.table]), all.len())?;
        let count = all[rows.table].rows();
        if let Some((position, id)) = rows.ids.iter().enumerate().find(|(_, id)| **id >= count) {
            return Err(error!(
                Request,
                "row {id} at position {position} is outside table {}, expected an id below {count}",
                rows.table
            ));
        }
        let order = RowOrder {
            input: Input::RowIds(rows.ids.to_vec()),
            positions: rows.ids.len(),
            tables,
            dtype: rows.dtype,
        };
        self.lay_out(order, rows.stride, rows.scheduling)
    }

    fn lay_out<'a>(
        &self,
        order: RowOrder,
        stride: Option<usize>,
        scheduling: Scheduling<'a>,
    ) -> Result<CheckedRows<'a>> {
        let tables = self.checkpoint().tables();
        let line: usize = order.tables.iter().map(|&table| order.tile_width(&tables[table])).sum();
        let (stride, value) = (stride.unwrap_or(line), order.dtype.value_bytes());
        ensure!(
            stride >= line && stride.is_multiple_of(value),
            Request,
            "the stride is {stride} bytes, expected a multiple of {value} that is at least {line}"
        );
        let len = order
            .positions
            .checked_sub(1)
            .map_or(0, |before_last| before_last.saturating_mul(stride).saturating_add(line));
        let priority = scheduling
            .priority
            .unwrap_or(by_size(order.positions, order.positions_in(self.config.rows.decode_tokens, tables)));
        Ok(CheckedRows { order, stride, len, priority, scheduling })
    }

    pub(super) fn check_destination(&self, request: &CheckedRows<'_>, destination: &Buffer) -> Result<()> {
        ensure!(
            destination.len() >= request.len,
            Request,
            "the destination has {} bytes, expected at least {}",
            destination.len(),
            request.len
        );
        match destination.cuda_device() {
            Some(ordinal) if Some(ordinal) != self.target.cuda_device() => Err(error!(
                Request,
                "the destination is on cuda:{ordinal}, but the engine is on {}", self.config.device
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn check_acquire(&self, acquire: &Acquire<'_>) -> Result<CheckedAcquire> {
        let (banks, layer) = (self.checkpoint().expert_banks(), acquire.layer);
        let bank = banks.binary_search_by_key(&layer, |bank| bank.layer()).map_err(|_| {
            let routed: Vec<u32> = banks.iter().map(|bank| bank.layer()).collect();
            error!(Request, "layer {layer} has no routed experts, expected one of {routed:?}")
        })?;
        let Some(&slots) = self.slots.get(bank) else {
            return Err(error!(
                Request,
                "this engine serves no experts; set experts.slots and experts.cache_mib"
            ));
        };
        let mut experts = acquire.ids.to_vec();
        experts.sort_unstable();
        experts.dedup();
        let count = banks[bank].experts();
        if let Some(id) = experts.last().filter(|&&id| id >= count) {
            return Err(error!(Request, "layer {layer} has no expert {id}, expected an id below {count}"));
        }
        ensure!(
            experts.len() <= slots,
            Capacity,
            "{} distinct experts of layer {layer} are asked for at once, but experts.slots is {slots}",
            experts.len()
        );
        let decode_ids = self.config.rows.decode_tokens * banks[bank].top_k().unwrap_or(1) as usize;
        let priority = acquire.scheduling.priority.unwrap_or(by_size(acquire.ids.len(), decode_ids));
        Ok(CheckedAcquire { bank, experts, priority })
    }
}

fn by_size(size: usize, decode_size: usize) -> Priority {
    if size <= decode_size { Priority::Decode } else { Priority::Prefill }
}

/// The chosen indices out of `count`, or all of them.
fn selection(what: &str, chosen: Option<&[usize]>, count: usize) -> Result<Vec<usize>> {
    let Some(chosen) = chosen else { return Ok((0..count).collect()) };
    ensure!(!chosen.is_empty(), Request, "the list of {what}s is empty, expected at least one");
    for (position, index) in chosen.iter().enumerate() {
        ensure!(*index < count, Request, "there is no {what} {index}, expected an index below {count}");
        ensure!(!chosen[..position].contains(index), Request, "{what} {index} is listed twice");
    }
    Ok(chosen.to_vec())
}
