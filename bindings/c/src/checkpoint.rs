//! A checkpoint, and what it holds.

use std::ffi::c_char;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;

use understage::{Checkpoint, Dtype, ExpertBank, Table};

use crate::pointer::{self, Out, array_mut, borrow, free, item};
use crate::request::{Sequences, understage_sequence};
use crate::status::{Result, guard, require, understage_status};
use crate::tagged::{report, tagged};
use crate::text::Strings;

/// The tables and routed experts of a model's files.
pub struct understage_checkpoint {
    pub(crate) checkpoint: Checkpoint,
    strings: Strings,
    notes: Vec<*const c_char>,
    companions: Vec<*const c_char>,
    /// Listed on first use, because there may be a hundred thousand.
    tensors: OnceLock<Vec<understage_tensor_info>>,
}

/// What a checkpoint holds.
#[repr(C)]
pub struct understage_checkpoint_info {
    pub struct_size: usize,
    /// The `model_type` of config.json, the `general.architecture` of a GGUF, or "raw".
    pub family: *const c_char,
    pub table_count: usize,
    /// The routed banks by ascending layer, and then any chunk banks.
    pub bank_count: usize,
    pub external_tensor_count: usize,
    /// Sentences about tables or experts that the files hold in a form that is not served.
    pub notes: *const *const c_char,
    pub note_count: usize,
    /// 1 if an engine refuses to fall back to buffered reads for this model.
    pub requires_direct_io: u64,
    /// The bytes of its files that are not served, and that you load yourself.
    pub dense_bytes: u64,
    /// The names of the tensors that belong with what is served, and that you must load and apply, such as biases.
    pub companion_tensors: *const *const c_char,
    pub companion_tensor_count: usize,
}

/// One layer's n-gram table.
#[repr(C)]
pub struct understage_table_info {
    pub struct_size: usize,
    /// The model's number for the layer, from 0.
    pub layer: u32,
    /// Token ids must be below this. It is 0 for a table that has no hash, and is read by row id.
    pub vocab_size: u32,
    pub rows: u64,
    /// Rows for each token.
    pub heads: usize,
    /// Values in a row.
    pub width: usize,
    /// Bytes in a row that is delivered as UNDERSTAGE_RAW.
    pub stored_row_bytes: usize,
    /// How many preceding tokens a position's rows depend on.
    pub history: usize,
    /// How rows are stored, such as "bf16", "e4m3" or a ggml type.
    pub encoding: *const c_char,
}

/// One layer's routed experts.
#[repr(C)]
pub struct understage_bank_info {
    pub struct_size: usize,
    /// The model's number for the layer, from 0. Dense layers leave gaps.
    pub layer: u32,
    /// Expert ids must be below this.
    pub experts: u32,
    /// Experts routed for each token, or 0 if the checkpoint does not say.
    pub top_k: u32,
    /// 1 for Grovemoe's second bank of a layer. See UNDERSTAGE_CHUNK_EXPERTS.
    pub chunk_experts: u32,
    /// The planes are gate, up and down, in that order, each followed by its scales.
    pub plane_count: usize,
    /// Bytes in all planes of one expert.
    pub expert_bytes: usize,
}

/// One projection of a bank, or one of its scales.
#[repr(C)]
pub struct understage_plane_info {
    pub struct_size: usize,
    /// "gate", "up", "gate_up" or "down". A scale's adds a suffix such as "_scale".
    pub name: *const c_char,
    /// The tensor's name in the checkpoint: expert 0's, if each has its own.
    pub tensor: *const c_char,
    /// The stored type as its format names it, such as "IQ2_XXS" or "BF16".
    pub encoding: *const c_char,
    /// One expert's shape in stored elements, slowest dimension first.
    pub shape: *const u64,
    pub dimension_count: usize,
    /// Bytes for one expert.
    pub bytes: usize,
}

/// A tensor that is served from its file, and that your loader must not load, map or prefetch.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct understage_tensor_info {
    pub struct_size: usize,
    pub name: *const c_char,
    pub path: *const c_char,
    /// Counted from the start of that file.
    pub offset: u64,
    pub bytes: u64,
}

tagged!(understage_checkpoint_info, requires_direct_io);
tagged!(understage_table_info, encoding);
tagged!(understage_bank_info, expert_bytes);
tagged!(understage_plane_info, bytes);
tagged!(understage_tensor_info, bytes);

impl understage_checkpoint {
    pub(crate) fn new(checkpoint: Checkpoint) -> Self {
        let strings = Strings::default();
        Self {
            notes: strings.keep_all(checkpoint.notes()),
            companions: strings.keep_all(checkpoint.companion_tensors()),
            checkpoint,
            strings,
            tensors: OnceLock::new(),
        }
    }

    fn table(&self, index: usize) -> Result<&Table> {
        item(self.checkpoint.tables(), index, "table")
    }

    fn bank_count(&self) -> usize {
        self.checkpoint.expert_banks().len() + self.checkpoint.chunk_banks().len()
    }

    fn bank(&self, index: usize) -> Result<&ExpertBank> {
        let routed = self.checkpoint.expert_banks();
        let count = self.bank_count();
        require!(index < count, "there is no bank {index}, expected an index below {count}");
        Ok(routed.get(index).unwrap_or_else(|| &self.checkpoint.chunk_banks()[index - routed.len()]))
    }

    fn tensors(&self) -> &[understage_tensor_info] {
        self.tensors.get_or_init(|| {
            let tensors = self.checkpoint.external_tensors().map(|tensor| understage_tensor_info {
                struct_size: 0,
                name: self.strings.keep(tensor.name()),
                path: self.strings.keep(tensor.path().as_os_str().as_bytes()),
                offset: tensor.range().start,
                bytes: tensor.range().end - tensor.range().start,
            });
            tensors.collect()
        })
    }
}

/// Reads and checks the headers of a Hugging Face folder, a GGUF file, or any file of a split GGUF.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_checkpoint_open(
    path: *const c_char,
    checkpoint: *mut *mut understage_checkpoint,
) -> understage_status {
    guard(|| {
        // SAFETY: the header's rules for pointers.
        let out = unsafe { Out::new(checkpoint, "checkpoint") }?;
        // SAFETY: the same.
        let path = unsafe { pointer::path(path, "path") }?;
        out.give(understage_checkpoint::new(Checkpoint::open(path)?));
        Ok(())
    })
}

/// Opens a GGUF model that lacks its table, together with a GGUF that holds only that table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_checkpoint_open_with_table(
    model: *const c_char,
    table: *const c_char,
    checkpoint: *mut *mut understage_checkpoint,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| unsafe {
        let out = Out::new(checkpoint, "checkpoint")?;
        let opened =
            Checkpoint::open_with_table(pointer::path(model, "model")?, pointer::path(table, "table")?)?;
        out.give(understage_checkpoint::new(opened));
        Ok(())
    })
}

/// Fails if a file's identity, size, times or header have changed since the checkpoint was opened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_checkpoint_verify(
    checkpoint: *const understage_checkpoint,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    guard(|| Ok(unsafe { borrow(checkpoint, "checkpoint") }?.checkpoint.verify()?))
}

/// Gives the counts that the indices of the next calls must be below.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_checkpoint_describe(
    checkpoint: *const understage_checkpoint,
    info: *mut understage_checkpoint_info,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    unsafe {
        report(checkpoint, "checkpoint", info, "info", |handle| {
            Ok(understage_checkpoint_info {
                struct_size: 0,
                family: handle.strings.keep(handle.checkpoint.family()),
                table_count: handle.checkpoint.tables().len(),
                bank_count: handle.bank_count(),
                external_tensor_count: handle.checkpoint.external_tensors().count(),
                notes: handle.notes.as_ptr(),
                note_count: handle.notes.len(),
                requires_direct_io: handle.checkpoint.requires_direct_io().into(),
                dense_bytes: handle.checkpoint.dense_bytes(),
                companion_tensors: handle.companions.as_ptr(),
                companion_tensor_count: handle.companions.len(),
            })
        })
    }
}

/// Describes a table. Tables are numbered in the order in which a gather writes them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_checkpoint_table(
    checkpoint: *const understage_checkpoint,
    table: usize,
    info: *mut understage_table_info,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    unsafe {
        report(checkpoint, "checkpoint", info, "info", |handle| {
            let table = handle.table(table)?;
            Ok(understage_table_info {
                struct_size: 0,
                layer: table.layer(),
                vocab_size: table.vocab_size(),
                rows: table.rows(),
                heads: table.heads(),
                width: table.width(),
                stored_row_bytes: table.row_bytes(Dtype::Raw),
                history: table.history(),
                encoding: handle.strings.keep(table.encoding()),
            })
        })
    }
}

/// Describes a bank. `bank` is an index, not a layer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_checkpoint_bank(
    checkpoint: *const understage_checkpoint,
    bank: usize,
    info: *mut understage_bank_info,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    unsafe {
        report(checkpoint, "checkpoint", info, "info", |handle| {
            let is_chunk = bank >= handle.checkpoint.expert_banks().len();
            let bank = handle.bank(bank)?;
            Ok(understage_bank_info {
                struct_size: 0,
                layer: bank.layer(),
                experts: bank.experts(),
                top_k: bank.top_k().unwrap_or(0),
                chunk_experts: is_chunk.into(),
                plane_count: bank.planes().len(),
                expert_bytes: bank.expert_bytes(),
            })
        })
    }
}

/// One of a bank's planes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_checkpoint_plane(
    checkpoint: *const understage_checkpoint,
    bank: usize,
    plane: usize,
    info: *mut understage_plane_info,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    unsafe {
        report(checkpoint, "checkpoint", info, "info", |handle| {
            let plane = item(handle.bank(bank)?.planes(), plane, "plane")?;
            Ok(understage_plane_info {
                struct_size: 0,
                name: handle.strings.keep(plane.name()),
                tensor: handle.strings.keep(plane.tensor()),
                encoding: handle.strings.keep(plane.encoding()),
                shape: plane.shape().as_ptr(),
                dimension_count: plane.shape().len(),
                bytes: plane.bytes(),
            })
        })
    }
}

/// Describes a tensor that your loader must skip. The tables' tensors come first, and then the experts'.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_checkpoint_external_tensor(
    checkpoint: *const understage_checkpoint,
    tensor: usize,
    info: *mut understage_tensor_info,
) -> understage_status {
    // SAFETY: the header's rules for pointers.
    unsafe {
        report(checkpoint, "checkpoint", info, "info", |handle| {
            item(handle.tensors(), tensor, "external tensor").copied()
        })
    }
}

/// Maps an id from the router to the id that serves it in a bank. In a chunk bank that is the id of its
/// group. In any other bank it is the same id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_checkpoint_lookup_id(
    checkpoint: *const understage_checkpoint,
    bank: usize,
    routed_id: u32,
    id: *mut u32,
) -> understage_status {
    guard(|| {
        // SAFETY: the header's rules for pointers.
        let out = unsafe { Out::new(id, "id") }?;
        // SAFETY: the same.
        let handle = unsafe { borrow(checkpoint, "checkpoint") }?;
        out.set(handle.bank(bank)?.lookup_id(routed_id));
        Ok(())
    })
}

/// Hashes a sequence's new tokens into row ids, as [token][head]. This reads nothing. `ids` has room for
/// `id_count`, which must be at least the tokens times the table's heads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_checkpoint_row_ids(
    checkpoint: *const understage_checkpoint,
    table: usize,
    sequence: *const understage_sequence,
    ids: *mut u64,
    id_count: usize,
) -> understage_status {
    guard(|| {
        // SAFETY: the header's rules for pointers.
        let handle = unsafe { borrow(checkpoint, "checkpoint") }?;
        // SAFETY: the same.
        let sequence = unsafe { Sequences::new(sequence, 1, "sequence") }?;
        let hashed = handle.table(table)?.row_ids(&sequence.list()[0])?;
        require!(id_count >= hashed.len(), "id_count is {id_count}, expected at least {}", hashed.len());
        // SAFETY: the same.
        unsafe { array_mut(ids, hashed.len(), "ids") }?.copy_from_slice(&hashed);
        Ok(())
    })
}

/// Plans and engines that were made from it go on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn understage_checkpoint_free(checkpoint: *mut understage_checkpoint) {
    // SAFETY: the header's rules for handles.
    unsafe { free(checkpoint) }
}
