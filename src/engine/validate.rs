//! Validates a request for rows in full, so that a bad one is refused before anything is written.

use std::sync::Arc;

use super::Engine;
use crate::actor::{Heads, Input, RowRequest, Urgency};
use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::config::Device;
use crate::error::{Result, ensure, error};
use crate::hash::{CheckedSequence, Sequence};
use crate::memory::Buffer;
use crate::request::{Destination, Gather, Priority, Rows, Scheduling};
use crate::reserve::{copy_of, no_room_for, with_room_for};

pub(super) struct CheckedRows<'a> {
    pub request: RowRequest,
    pub layout: Layout,
    pub urgency: Urgency,
    pub scheduling: Scheduling<'a>,
    pub destination: Destination,
}

/// Where lines of rows lie in a destination.
pub(super) struct Layout {
    pub stride: usize,
    /// The destination's minimum length.
    pub len: usize,
    value_bytes: usize,
}

impl Layout {
    pub fn new(lines: usize, line_bytes: usize, stride: Option<usize>, dtype: Dtype) -> Result<Self> {
        let stride = stride.unwrap_or(line_bytes);
        let value_bytes = dtype.value_bytes();
        ensure!(
            stride >= line_bytes && stride.is_multiple_of(value_bytes),
            Request,
            "the stride is {stride} bytes, expected a multiple of {value_bytes} that is at least {line_bytes}"
        );
        // The last line needs no padding after it.
        let len = if lines == 0 { 0 } else { (lines - 1).saturating_mul(stride).saturating_add(line_bytes) };
        Ok(Self { stride, len, value_bytes })
    }

    /// Checks that an engine on `device` can write these lines to `destination`. Any can write to the host.
    pub fn check(&self, destination: &Buffer, device: Device) -> Result<()> {
        let len = destination.len();
        ensure!(len >= self.len, Request, "the destination has {len} bytes, expected at least {}", self.len);
        if destination.is_on_host() {
            return Ok(());
        }
        ensure!(
            destination.device() == device,
            Request,
            "the destination is on {}, but the engine is on {device}",
            destination.device()
        );
        let address = destination.address();
        ensure!(
            address.is_multiple_of(self.value_bytes),
            Request,
            "the destination is at {address:#x}, expected a multiple of {} on a GPU",
            self.value_bytes
        );
        Ok(())
    }
}

impl Engine {
    fn check_tables(&self, chosen: Option<&[usize]>, dtype: Dtype) -> Result<Vec<usize>> {
        let all = self.checkpoint().tables();
        let family = self.checkpoint().family();
        ensure!(
            self.config.rows.enabled,
            Request,
            "this engine serves no rows, because rows.enabled is false"
        );
        ensure!(!all.is_empty(), Request, "this {family} checkpoint has no n-gram table");
        let tables = selection("table", chosen, all.len())?;
        if let Some(opaque) = tables.iter().find(|&&table| !all[table].codec.decodes()) {
            ensure!(
                dtype == Dtype::Raw,
                Request,
                "table {opaque} has no known encoding, so only raw rows are served"
            );
        }
        Ok(tables)
    }

    /// The tables and heads of a gather.
    pub(super) fn check_selection(
        &self,
        tables: Option<&[usize]>,
        heads: Option<&[usize]>,
        dtype: Dtype,
    ) -> Result<(Vec<usize>, Arc<Heads>)> {
        let tables = self.check_tables(tables, dtype)?;
        // The first table stands for all: a checkpoint opens only if they share heads and vocabulary.
        let first = &self.checkpoint().tables()[tables[0]];
        ensure!(first.is_hashed(), Request, "table {} has no hash, so it takes only row ids", tables[0]);
        let select = |heads| Ok(Arc::new(Heads::new(&first.hash, &selection("head", heads, first.heads())?)));
        let heads = match heads {
            None => self.all_heads.get_or_init(|| select(None)).clone(),
            some => select(some),
        };
        Ok((tables, heads?))
    }

    pub(super) fn check_gather<'a>(&self, gather: &Gather<'a>) -> Result<CheckedRows<'a>> {
        let (tables, heads) = self.check_selection(gather.tables, gather.heads, gather.dtype)?;
        let sequences = check_sequences(gather.sequences, &self.checkpoint().tables()[tables[0]])?;
        let positions = sequences.iter().map(CheckedSequence::len).sum();
        let request =
            RowRequest { input: Input::Tokens { sequences, heads }, positions, tables, dtype: gather.dtype };
        self.lay_out(request, gather.destination, gather.scheduling)
    }

    pub(super) fn check_rows<'a>(&self, rows: &Rows<'a>) -> Result<CheckedRows<'a>> {
        let tables = self.check_tables(Some(&[rows.table]), rows.dtype)?;
        let count = self.checkpoint().tables()[rows.table].rows();
        if let Some((position, id)) = rows.ids.iter().enumerate().find(|(_, id)| **id >= count) {
            return Err(error!(
                Request,
                "row {id} at position {position} is outside table {}, expected an id below {count}",
                rows.table
            ));
        }
        let request = RowRequest {
            input: Input::RowIds(copy_of(rows.ids, "row ids")?),
            positions: rows.ids.len(),
            tables,
            dtype: rows.dtype,
        };
        self.lay_out(request, rows.destination, rows.scheduling)
    }

    fn lay_out<'a>(
        &self,
        request: RowRequest,
        destination: Destination,
        scheduling: Scheduling<'a>,
    ) -> Result<CheckedRows<'a>> {
        let tables = self.checkpoint().tables();
        let line_bytes = request.tables.iter().map(|&table| request.tile_width(&tables[table])).sum();
        let layout = Layout::new(request.positions, line_bytes, destination.stride, request.dtype)?;
        let decode_positions = request.positions_in(self.config.rows.decode_tokens, tables);
        let urgency = match scheduling.priority_for(request.positions, decode_positions) {
            Priority::Decode if request.positions > decode_positions => Urgency::LargeDecode,
            priority => priority.into(),
        };
        Ok(CheckedRows { request, layout, urgency, scheduling, destination })
    }
}

/// Validates the sequences' tokens, and copies what hashing needs of them.
pub(super) fn check_sequences(sequences: &[Sequence<'_>], table: &Table) -> Result<Vec<CheckedSequence>> {
    let mut copies = with_room_for(sequences.len(), "sequences")?;
    for (index, sequence) in sequences.iter().enumerate() {
        sequence.check(table.vocab_size()).map_err(|cause| error!(Request, "sequence {index}: {cause}"))?;
        let start = copies.last().map_or(0, |last: &CheckedSequence| last.positions().end);
        let Some(copy) = CheckedSequence::copy(sequence, start) else {
            // Many short copies may have left no memory even for the message.
            drop(copies);
            return Err(no_room_for(sequences.len(), "sequences' tokens"));
        };
        copies.push(copy);
    }
    Ok(copies)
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
