//! The parts of tables that are held in host memory.

use super::Buffer;

/// What is held in memory of one table. `T` is a length in a plan, and a buffer in an engine.
pub(crate) enum Held<T> {
    /// Every stored row, end to end.
    Rows(T),
    /// For each plane, its bytes of every row, if it is held.
    Planes(Vec<Option<T>>),
}

/// What is held of each table.
#[derive(Default)]
pub(crate) struct Resident(pub Vec<Held<Buffer>>);

impl Resident {
    pub fn rows(&self, table: usize) -> Option<&Buffer> {
        match self.0.get(table)? {
            Held::Rows(rows) => Some(rows),
            Held::Planes(_) => None,
        }
    }

    pub fn plane(&self, table: usize, plane: usize) -> Option<&[u8]> {
        match self.0.get(table)? {
            Held::Rows(_) => None,
            Held::Planes(planes) => planes[plane].as_ref().map(Buffer::host),
        }
    }
}
