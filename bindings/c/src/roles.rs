//! From a tensor's name to what serves it.

use std::ffi::c_char;

use understage::TensorRole;

use crate::checkpoint::understage_checkpoint;
use crate::pointer::text;
use crate::request::UNDERSTAGE_NO_EXPERT;
use crate::status::understage_status::UNDERSTAGE_ERROR_INTERNAL;
use crate::status::{Failure, understage_status};
use crate::tagged::{report, tagged, zeroed};

/// A kind of role: one plane of a layer's experts.
pub const UNDERSTAGE_ROLE_EXPERTS: u32 = 1;
/// A kind of role: consecutive rows of a table, or their scales.
pub const UNDERSTAGE_ROLE_ROWS: u32 = 2;

/// What an engine serves in place of a tensor, or of a part of one. Fields of the other kind are 0.
#[repr(C)]
pub struct understage_tensor_role {
    pub struct_size: usize,
    /// UNDERSTAGE_ROLE_EXPERTS, UNDERSTAGE_ROLE_ROWS, or 0 if there is no such role.
    pub kind: u32,
    /// For experts: the model's number for the layer.
    pub layer: u32,
    /// 1 if they are its chunk experts.
    pub chunk_experts: u32,
    /// The expert if the tensor holds only one of several, and otherwise UNDERSTAGE_NO_EXPERT.
    pub expert: u32,
    /// An index into the bank's planes.
    pub plane: usize,
    /// For rows: an index into the checkpoint's tables.
    pub table: usize,
    /// The first row's id in the table.
    pub table_row: u64,
    /// That row's index in the tensor.
    pub tensor_row: u64,
    pub rows: u64,
}

tagged!(understage_tensor_role, rows);

/// Role `index` of the tensor with this name. A tensor that you must load yourself has none, and one that
/// tables share has several. Past the last, `kind` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_checkpoint_tensor_role(
    checkpoint: *const understage_checkpoint,
    tensor: *const c_char,
    index: usize,
    role: *mut understage_tensor_role,
) -> understage_status {
    let describe = |handle: &understage_checkpoint| {
        // SAFETY: the header's rules for pointers.
        let roles = handle.checkpoint.roles_of(unsafe { text(tensor, "tensor") }?);
        Ok(match roles.get(index).copied() {
            Some(TensorRole::Experts { layer, chunk_experts, plane, expert, .. }) => understage_tensor_role {
                kind: UNDERSTAGE_ROLE_EXPERTS,
                layer,
                chunk_experts: chunk_experts.into(),
                expert: expert.unwrap_or(UNDERSTAGE_NO_EXPERT),
                plane,
                ..zeroed()
            },
            Some(TensorRole::Rows { table, table_row, tensor_row, rows, .. }) => understage_tensor_role {
                kind: UNDERSTAGE_ROLE_ROWS,
                table,
                table_row,
                tensor_row,
                rows,
                ..zeroed()
            },
            Some(role) => {
                return Err(Failure::new(
                    UNDERSTAGE_ERROR_INTERNAL,
                    format_args!("C has no form for {role:?}"),
                ));
            }
            None => zeroed(),
        })
    };
    // SAFETY: the header's rules for pointers.
    unsafe { report(checkpoint, "checkpoint", role, "role", describe) }
}
