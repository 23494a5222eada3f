//! The submit/complete queue that an application talks to.

mod actor_builder;
mod allocator;
pub(crate) mod assemble;
mod disk_cache;
mod elastic;
mod experts;
mod gate;
mod lease;
pub(crate) mod monitor;
mod opening;
mod outcome;
mod plan;
mod platform;
mod recorder;
mod resizer;
mod rows;
mod slots;
mod stats;
mod validate;
mod waiting;
mod waves;

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use assemble::Assembly;
use elastic::Membership;
pub use gate::{Gate, GateOptions, GateStep};
pub use lease::Lease;
pub use opening::{MemoryPlan, OpenOptions, SlotArray, SlotPool};
pub use outcome::{Completion, EngineInfo, Rejected, Ticket, WaitError};
use plan::ExpertPlan;
pub use plan::{Application, Budget, Footprint, Room, usable_host_bytes};
pub(crate) use platform::Platform;
use recorder::Recorder;
use resizer::Resizer;
pub use stats::{LayerStats, Stats};
pub use waves::Waves;

use crate::actor::{Credit, Credits, Heads, Message, SharedState};
use crate::checkpoint::Checkpoint;
use crate::config::{Config, Device};
use crate::device::DeviceContext;
use crate::error::Result;
use crate::lock::lock;
use crate::memory::populator::Populator;
use crate::memory::{Buffer, HostMemory};
use crate::profile::StageProfile;
use crate::request::CancelToken;
use crate::runtime::{CacheThread, Executor, Status};

/// Serves one checkpoint's rows and experts. Any thread may call it.
///
/// A `submit_` call returns at once, and each ticket gets exactly one [`Completion`]. The blocking
/// calls wait for their own, which nothing else sees. Dropping the engine is [`Self::close`].
///
/// In a child made by `fork` every request fails, and dropping it leaves the parent's alone. Open a new one.
pub struct Engine {
    populator: Mutex<Option<Populator>>,
    membership: Mutex<Option<Membership>>,
    recorder: Option<Recorder>,
    /// Keeps the slot arrays allocated after the actors have stopped. Closing lets go of it first.
    slot_memory: Vec<Buffer>,
    // The actors unwind first, and the device is released last.
    executor: Executor,
    resizer: Arc<Resizer>,
    /// Whether the slots are in host memory that it has allocated.
    can_resize: bool,
    cache_thread: Option<CacheThread>,
    shared: Arc<SharedState>,
    config: Config,
    experts: ExpertPlan,
    all_heads: OnceLock<Result<Arc<Heads>>>,
    hints: Credits,
    gates: Credits,
    info: EngineInfo,
    memory: Arc<dyn HostMemory>,
    device: DeviceContext,
}

impl Engine {
    /// Plans its memory, refuses with the numbers if that does not fit, then allocates and starts.
    pub fn open(checkpoint: &Checkpoint, config: &Config) -> Result<Self> {
        Self::open_with(checkpoint, config, OpenOptions::new())
    }

    /// [`Self::open`], with options that a configuration file cannot express.
    pub fn open_with(checkpoint: &Checkpoint, config: &Config, options: OpenOptions<'_>) -> Result<Self> {
        Assembly::new(checkpoint, config, options, &Platform::system())?.start()
    }

    /// What [`Self::open`] would allocate, and whether that fits. This opens no device.
    pub fn plan(checkpoint: &Checkpoint, config: &Config) -> Result<MemoryPlan> {
        assemble::plan(checkpoint, config, &Platform::system())
    }

    /// Checks that the files which it reads have not changed since the checkpoint was opened.
    pub fn verify(&self) -> Result<()> {
        self.status().check_running()?;
        self.shared.files.verify()
    }

    /// Fails if a file's contents have changed, as a request would after its reads. It is for the adapters whose
    /// engines read the same files themselves, and is no part of the API.
    #[doc(hidden)]
    pub fn check_files(&self) -> Result<()> {
        self.status().check_running()?;
        self.shared.change_check.run(&self.shared.files, self.shared.files.indices())
    }

    /// The checkpoint that it serves.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.shared.checkpoint
    }

    /// The modes in use, the memory planned, and any warnings.
    pub fn info(&self) -> EngineInfo {
        let mut info = self.info.clone();
        let files = &self.shared.files;
        let in_use = files.mirror_indices().filter(|&index| files.is_in_use(index));
        info.mirrors = in_use.map(|index| files.source(index).path.clone()).collect();
        info.warnings.extend(files.drops.first_warning.get().cloned());
        if let Some(warning) = files.late_fallbacks.first_warning.get() {
            info.direct_io = false;
            info.warnings.push(warning.clone());
        }
        info
    }

    /// Where its slots and its [buffers](Self::buffer) are.
    pub fn device(&self) -> Device {
        self.config.device
    }

    /// How long work has waited for each actor, and taken in it, since it opened.
    pub fn profile(&self) -> Vec<StageProfile> {
        if self.status().is_inherited() { Vec::new() } else { self.shared.profiler.snapshot() }
    }

    /// A zeroed destination on the engine's device. It is the caller's, and outside the budget.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.status().check_running()?;
        match self.device.allocate_on_accelerator(len)? {
            Some(buffer) => Ok(buffer),
            None => Ok(Buffer::from_pages(self.memory.allocate(len)?, None)),
        }
    }

    /// Refuses all later requests and ends the open ones, without waiting. Their completions can still be
    /// taken, and blocking calls on other threads return.
    pub fn shutdown(&self) {
        self.executor.shut_down();
    }

    /// [`Self::shutdown`], and then waits until the threads have ended and freed their memory. Any thread may
    /// call it, any number of times. This is how an engine that is shared gets the result of [`Self::close`].
    ///
    /// If a thread does not end in time, the tickets that are still open complete with the same error and
    /// without their buffers. That thread may yet write to them, so the application must not free its own.
    pub fn join(&self) -> Result<()> {
        self.end_side_work();
        let outcome = self.executor.join();
        outcome.and(self.flush_disk_cache())
    }

    /// Drops the work that has not started, waits for what has, and frees everything.
    ///
    /// An error means that the kernel or the GPU never answered, and that their memory was leaked.
    pub fn close(mut self) -> Result<()> {
        self.end_side_work();
        if !self.status().is_inherited() {
            self.slot_memory.clear();
        }
        let outcome = self.executor.close();
        outcome.and(self.flush_disk_cache())
    }

    fn flush_disk_cache(&self) -> Result<()> {
        self.cache_thread.as_ref().filter(|_| !self.status().is_inherited()).map_or(Ok(()), CacheThread::join)
    }

    /// Ends what runs beside the actors.
    fn end_side_work(&self) {
        if !self.status().is_inherited() {
            self.stop_populating();
            lock(&self.membership).take();
            self.recorder.iter().for_each(Recorder::flush);
        }
    }

    fn stop_populating(&self) {
        lock(&self.populator).take();
    }

    fn status(&self) -> &Arc<Status> {
        &self.executor.completions().status
    }

    /// `None` if the hint is to be dropped.
    fn hint_credit(&self, cancel: Option<&CancelToken>) -> Result<Option<Credit>> {
        self.status().check_running()?;
        if cancel.is_some_and(CancelToken::is_cancelled) {
            return Ok(None);
        }
        let credit = self.hints.take();
        self.shared.counters.hints_dropped.add(credit.is_none().into());
        Ok(credit)
    }

    fn send(&self, message: Message) {
        self.executor.router().submit(message);
        self.executor.advance();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.end_side_work();
        if self.status().is_inherited() {
            // The threads are the parent's, and may have been changing these at the fork.
            std::mem::forget(std::mem::take(&mut self.populator));
            std::mem::forget(std::mem::take(&mut self.membership));
            std::mem::forget(self.resizer.clone());
            std::mem::forget(self.recorder.take());
            std::mem::forget(self.cache_thread.take());
            // A forked child lacks the resident tables' pages, and may have mapped others at their addresses.
            std::mem::forget(self.shared.clone());
            // It may not call the accelerator's driver either.
            std::mem::forget(self.device.accelerator().cloned());
            std::mem::forget(std::mem::take(&mut self.slot_memory));
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("info", &self.info).finish_non_exhaustive()
    }
}
