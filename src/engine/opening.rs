//! What an application may learn before it opens an engine, and hand over when it does.

use std::ffi::c_void;
use std::fmt;

use crate::config::SlotLayout;
use crate::error::{Error, Result, ensure};
use crate::memory::Buffer;
use crate::request::CancelToken;

/// What an engine would allocate. See [`Engine::plan`](crate::Engine::plan).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// Host bytes by purpose. The purposes are for people, and may change.
    pub host: Vec<(&'static str, u64)>,
    /// The same on a GPU.
    pub device: Vec<(&'static str, u64)>,
    /// The most host bytes that a plan may have on this machine now, if that is known.
    pub usable_host_bytes: Option<u64>,
    /// Why the plan is over a budget or over that limit, if it is.
    pub refusal: Option<Error>,
    /// The arrays of expert slots. Padded slots have none.
    pub slot_arrays: Vec<SlotArray>,
    /// How many slots there are, and which layers share them.
    pub slot_pools: Vec<SlotPool>,
}

/// The slots of one layer, or those that several layers share.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlotPool {
    /// The layers whose experts go here, ascending.
    pub layers: Vec<u32>,
    /// Whether those are [chunk experts](crate::Checkpoint::chunk_banks).
    pub chunk_experts: bool,
    /// Slot ids are below this.
    pub slots: usize,
    /// How many of them are kept free for misses and hints. One acquire may hold all the others.
    pub spare_slots: usize,
    /// The memory of one slot.
    pub slot_bytes: usize,
    /// It is never `Auto`.
    pub layout: SlotLayout,
}

/// One plane of all the slots of a layer or of a pool. Slot `s` starts `s * (bytes / slots)` bytes
/// into it, so it is a tensor that `ggml_mul_mat_id` or a grouped GEMM can read as it is.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlotArray {
    /// The layers whose experts go here, ascending.
    pub layers: Vec<u32>,
    /// Whether those are [chunk experts](crate::Checkpoint::chunk_banks).
    pub chunk_experts: bool,
    /// An index into [`ExpertBank::planes`](crate::ExpertBank::planes).
    pub plane: usize,
    /// The plane that follows that one in each slot, with `experts.join_gate_up`. It has no array of its own.
    pub joined_plane: Option<usize>,
    /// Slot ids are below this.
    pub slots: usize,
    /// The array's length.
    pub bytes: usize,
    /// Where it starts on the engine's device, for as long as the engine is open. It is 0 in a plan.
    pub address: usize,
}

/// The parts of opening an engine that a configuration file cannot express.
#[derive(Default)]
#[must_use]
pub struct OpenOptions<'a> {
    pub(super) cancel: Option<&'a CancelToken>,
    pub(super) progress: Option<&'a mut dyn FnMut(u64, u64)>,
    comparison_progress: Option<&'a mut dyn FnMut(u64, u64)>,
    pub(super) slot_memory: Option<Vec<Buffer>>,
    pub(super) driver_context: Option<usize>,
}

impl<'a> OpenOptions<'a> {
    /// What [`Engine::open`](crate::Engine::open) uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives up comparing mirrors, or reading tables into memory, when `token` is cancelled.
    pub fn cancel_on(mut self, token: &'a CancelToken) -> Self {
        self.cancel = Some(token);
        self
    }

    /// Is told, on the opening thread, how many bytes of tables have been read into memory, and how
    /// many there are in all. Before that, it is told the same of mirrors that have to be compared.
    pub fn progress(mut self, report: &'a mut dyn FnMut(u64, u64)) -> Self {
        self.progress = Some(report);
        self
    }

    /// Is told of the mirrors' comparison, in the place of [`Self::progress`].
    pub fn comparison_progress(mut self, report: &'a mut dyn FnMut(u64, u64)) -> Self {
        self.comparison_progress = Some(report);
        self
    }

    /// Fails once the opening has been cancelled.
    pub(super) fn report_comparison(&mut self, done: u64, total: u64) -> Result<()> {
        if let Some(report) = self.comparison_progress.as_mut().or(self.progress.as_mut()) {
            report(done, total);
        }
        self.check_cancel()
    }

    pub(super) fn check_cancel(&self) -> Result<()> {
        ensure!(!self.cancel.is_some_and(CancelToken::is_cancelled), Cancelled, "opening was cancelled");
        Ok(())
    }

    /// Works in the application's `CUcontext` instead of the device's primary one.
    ///
    /// # Safety
    /// The context must outlive the engine, and every buffer, lease and gate that comes from it.
    pub unsafe fn cuda_context(mut self, context: *mut c_void) -> Self {
        self.driver_context = if context.is_null() { None } else { Some(context.expose_provenance()) };
        self
    }

    /// Puts the expert slots in the application's own memory: a buffer on the engine's device for each of
    /// [`MemoryPlan::slot_arrays`], in that order. They still count towards `experts.cache_mib` and
    /// `memory.total`. The slots must be [packed](SlotLayout::Packed).
    pub fn slot_memory(mut self, arrays: Vec<Buffer>) -> Self {
        self.slot_memory = Some(arrays);
        self
    }
}

impl fmt::Debug for OpenOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OpenOptions").field("slot_memory", &self.slot_memory).finish_non_exhaustive()
    }
}
