//! A checkpoint that is described by extents.

use std::ffi::c_char;

use understage::{RawBank, RawCheckpoint, RawPlane, RawTable};

use crate::checkpoint::understage_checkpoint;
use crate::pointer::{Out, array, optional, path, text};
use crate::status::{Failure, Result, guard, understage_status};
use crate::tagged::{read_all, tagged};

/// `count` rows or experts that lie end to end from byte `offset` of a file.
#[repr(C)]
pub struct understage_extent {
    pub path: *const c_char,
    pub offset: u64,
    pub count: u64,
}

/// A table of equal rows. It has no hash, so it is read only by row id.
#[repr(C)]
pub struct understage_raw_table {
    pub struct_size: usize,
    pub layer: u32,
    /// The table's one scale, which the encodings "e4m3" and "nvfp4" need and ggml's may have. 0 is none.
    pub scale: f32,
    pub row_bytes: usize,
    /// Such as "bf16" or "Q8_0". With NULL, rows can be delivered only as UNDERSTAGE_RAW.
    pub encoding: *const c_char,
    pub extents: *const understage_extent,
    pub extent_count: usize,
}

/// A stretch of bytes that every expert of a bank has.
#[repr(C)]
pub struct understage_raw_plane {
    pub struct_size: usize,
    pub name: *const c_char,
    /// For one expert.
    pub bytes: usize,
    pub extents: *const understage_extent,
    pub extent_count: usize,
}

/// One layer's routed experts.
#[repr(C)]
pub struct understage_raw_bank {
    pub struct_size: usize,
    pub layer: u32,
    /// Experts routed for each token, or 0 if that is not known.
    pub top_k: u32,
    pub planes: *const understage_raw_plane,
    pub plane_count: usize,
}

tagged!(understage_raw_table, extent_count);
tagged!(understage_raw_plane, extent_count);
tagged!(understage_raw_bank, plane_count);

unsafe fn table(from: &understage_raw_table) -> Result<RawTable> {
    let mut table = RawTable::new(from.layer, from.row_bytes);
    if from.scale != 0.0 {
        table = table.scale(from.scale);
    }
    // SAFETY: the header's rules for pointers.
    unsafe {
        if let Some(encoding) = optional(from.encoding, || text(from.encoding, "encoding"))? {
            table = table.encoding(encoding);
        }
        for extent in array(from.extents, from.extent_count, "a table's extents")? {
            table = table.extent(path(extent.path, "an extent's path")?, extent.offset, extent.count);
        }
    }
    Ok(table)
}

unsafe fn plane(from: &understage_raw_plane) -> Result<RawPlane> {
    // SAFETY: the header's rules for pointers.
    unsafe {
        let mut plane = RawPlane::new(text(from.name, "a plane's name")?, from.bytes);
        for &understage_extent { path: file, offset, count } in
            array(from.extents, from.extent_count, "a plane's extents")?
        {
            let experts = u32::try_from(count).map_err(|_| {
                Failure::argument(format_args!(
                    "an extent has {count} experts, expected at most {}",
                    u32::MAX
                ))
            })?;
            plane = plane.extent(path(file, "an extent's path")?, offset, experts);
        }
        Ok(plane)
    }
}

unsafe fn bank(from: &understage_raw_bank) -> Result<RawBank> {
    let mut bank = RawBank::new(from.layer);
    if from.top_k > 0 {
        bank = bank.top_k(from.top_k);
    }
    // SAFETY: the header's rules for pointers.
    unsafe {
        for described in read_all(from.planes, from.plane_count, "planes")? {
            bank = bank.plane(plane(&described)?);
        }
    }
    Ok(bank)
}

/// Opens files of any format, given where their tables and experts lie. Every extent must be inside a
/// regular file and overlap no other. Tables keep their order, and banks may come in any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_checkpoint_open_raw(
    tables: *const understage_raw_table,
    table_count: usize,
    banks: *const understage_raw_bank,
    bank_count: usize,
    checkpoint: *mut *mut understage_checkpoint,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        let out = Out::new(checkpoint, "checkpoint")?;
        let mut raw = RawCheckpoint::new();
        for described in read_all(tables, table_count, "tables")? {
            raw = raw.table(table(&described)?);
        }
        for described in read_all(banks, bank_count, "banks")? {
            raw = raw.bank(bank(&described)?);
        }
        out.give(understage_checkpoint::new(raw.open()?));
        Ok(())
    })
}
