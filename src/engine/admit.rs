//! Checks a request for rows in full, so that a bad one is refused before anything is written.

use super::Engine;
use crate::actor::{Input, RowOrder};
use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::error::{Result, ensure, error};
use crate::hash::Context;
use crate::memory::Buffer;
use crate::request::{Gather, Priority, Rows, Scheduling};

pub(super) struct CheckedRows<'a> {
    pub order: RowOrder,
    pub stride: usize,
    /// The least length of a destination.
    pub len: usize,
    pub priority: Priority,
    pub scheduling: Scheduling<'a>,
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
        if let Some(opaque) = order.tables.iter().find(|&&table| !tables[table].codec.decodes()) {
            ensure!(
                order.dtype == Dtype::Raw,
                Request,
                "table {opaque} has no known encoding, so only raw rows are served"
            );
        }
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
            .priority_for(order.positions, order.positions_in(self.config.rows.decode_tokens, tables));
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
