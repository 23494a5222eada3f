//! A validated request for rows. A position is a token, or a row id.

use std::sync::Arc;

use super::workspace::Lookup;
use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::disk_cache::GroupId;
use crate::hash::{CheckedSequence, NgramHash};
use crate::memory::row_cache::RowKey;

/// `(0, 0)`, `(1, 1)`, and so on.
static GROUP_COLUMNS: [(usize, usize); GroupId::MAX_ROWS] = {
    let mut columns = [(0, 0); GroupId::MAX_ROWS];
    let mut index = 0;
    while index < columns.len() {
        columns[index] = (index, index);
        index += 1;
    }
    columns
};

pub(crate) struct RowRequest {
    pub input: Input,
    pub positions: usize,
    pub tables: Vec<usize>,
    pub dtype: Dtype,
}

pub(crate) enum Input {
    Tokens { sequences: Vec<CheckedSequence>, heads: Arc<Heads> },
    RowIds(Vec<u64>),
}

/// The heads that a gather asks for.
pub(crate) struct Heads {
    pub count: usize,
    /// For each order of n-gram.
    pub(super) of_order: Vec<OrderHeads>,
}

pub(super) struct OrderHeads {
    /// Each head, ascending, with its column in the output.
    pub columns: Vec<(usize, usize)>,
    /// Tells this choice of heads from every other in the cache. It is 0 for all of the order's heads, and
    /// otherwise has a bit for each chosen one. `None` if that takes more than 32 bits.
    pub choice: Option<u32>,
}

impl Heads {
    /// `heads` are distinct, and listed as they are to appear in the output.
    pub fn new(hash: &NgramHash, heads: &[usize]) -> Self {
        let of_order = (0..hash.orders()).map(|order| {
            let all = hash.heads_of(order);
            let mut columns: Vec<_> =
                heads.iter().copied().zip(0..).filter(|(head, _)| all.contains(head)).collect();
            columns.sort_unstable();
            let add_bit = |bits: u32, &(head, _): &(usize, usize)| {
                Some(bits | 1u32.checked_shl((head - all.start) as u32)?)
            };
            let choice =
                if columns.len() == all.len() { Some(0) } else { columns.iter().try_fold(0, add_bit) };
            OrderHeads { columns, choice }
        });
        Self { count: heads.len(), of_order: of_order.collect() }
    }
}

impl RowRequest {
    /// The units of work that its job counts: one for each position and table.
    pub fn units(&self) -> usize {
        self.positions * self.tables.len()
    }

    /// Rows for each position and table.
    pub fn columns(&self) -> usize {
        match &self.input {
            Input::Tokens { heads, .. } => heads.count,
            Input::RowIds(_) => 1,
        }
    }

    /// Bytes for each position in one table.
    pub fn tile_width(&self, table: &Table) -> usize {
        self.columns() * table.row_bytes(self.dtype)
    }

    /// How many positions make `tokens` tokens' worth of rows.
    pub fn positions_in(&self, tokens: usize, tables: &[Table]) -> usize {
        match self.input {
            Input::Tokens { .. } => tokens,
            Input::RowIds(_) => tokens * tables[self.tables[0]].heads(),
        }
    }

    /// The heads that a key of this order stands for, each with its column. Each row id counts as a head, and its
    /// column is counted from the key's position.
    pub(super) fn columns_of(&self, order: u32) -> &[(usize, usize)] {
        match &self.input {
            Input::Tokens { heads, .. } => &heads.of_order[order as usize].columns,
            Input::RowIds(_) => &GROUP_COLUMNS[..=order as usize],
        }
    }

    /// The row ids of a key that is a group of them.
    pub(super) fn group(&self, order: u32, value: u64) -> Option<&[u64]> {
        match &self.input {
            Input::RowIds(ids) if order > 0 => Some(&ids[value as usize..][..=order as usize]),
            _ => None,
        }
    }

    /// The row that a key selects for this head.
    pub(super) fn row(&self, table: &Table, head: usize, order: u32, value: u64) -> u64 {
        match self.input {
            Input::Tokens { .. } => table.hash.row(head, value),
            Input::RowIds(_) => self.group(order, value).map_or(value, |ids| ids[head]),
        }
    }

    /// A lookup's rows, as they follow each other in staging.
    pub(super) fn rows_of(&self, table: &Table, lookup: &Lookup) -> impl Iterator<Item = u64> {
        let &Lookup { order, value, .. } = lookup;
        self.columns_of(order).iter().map(move |&(head, _)| self.row(table, head, order, value))
    }

    /// The names of a lookup's rows in the row cache, or `None` if they cannot be cached. An n-gram has one name for
    /// all its rows, and row ids have one each.
    pub(super) fn cache_keys(
        &self,
        table: usize,
        lookup: &Lookup,
    ) -> Option<impl ExactSizeIterator<Item = RowKey> + Clone + use<'_>> {
        let &Lookup { order, value, .. } = lookup;
        // Kind 0 is a row id, and the others are n-grams.
        let (kind, choice) = match &self.input {
            Input::Tokens { heads, .. } => (1 + order, heads.of_order[order as usize].choice?),
            Input::RowIds(_) => (0, 0),
        };
        let scope = (table as u64) << 40 | u64::from(kind) << 32 | u64::from(choice);
        let group = self.group(order, value);
        let key = move |index: usize| RowKey { value: group.map_or(value, |ids| ids[index]), scope };
        Some((0..group.map_or(1, <[u64]>::len)).map(key))
    }
}
