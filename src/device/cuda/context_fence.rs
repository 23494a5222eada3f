//! A fence after all the work in a context, for a stream in which no event can be recorded.
//!
//! An event that is recorded during a capture marks nothing outside the graph. It cannot be recorded later
//! either, because the application may destroy the stream once the lease is gone. `cuCtxSynchronize` and
//! `cuCtxRecordEvent` invalidate every capture in the context. That leaves `cuMemFree`, which waits for all the
//! context's streams, and which a thread in relaxed mode may call during a capture.

use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use super::Gpu;
use super::driver::call;
use super::poll::poll_until;
use crate::device::Fence;
use crate::error::Result;
use crate::lock::lock;
use crate::sys;

/// One of the GPU's large pages. The driver packs smaller allocations together, and can free them without
/// unmapping anything.
const ALLOCATION_BYTES: usize = 2 << 20;
/// How often the allocation is tried again while the GPU's memory is full.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct ContextFence {
    gpu: Arc<Gpu>,
    /// Does the waiting. `None` once it has been joined.
    thread: Option<JoinHandle<()>>,
    outcome: Arc<OnceLock<Result<()>>>,
}

impl ContextFence {
    /// If no thread can be started, this call does the waiting.
    pub fn start(gpu: &Arc<Gpu>) -> Self {
        let outcome = Arc::new(OnceLock::new());
        let wait = {
            let gpu = gpu.clone();
            let outcome = outcome.clone();
            move || {
                outcome.get_or_init(|| allocate_and_free(&gpu));
            }
        };
        let thread = sys::thread::spawn("us-fence", wait.clone()).ok();
        if thread.is_none() {
            wait();
        }
        Self { gpu: gpu.clone(), thread, outcome }
    }
}

fn allocate_and_free(gpu: &Gpu) -> Result<()> {
    let _turn = lock(&gpu.context_fence_turn);
    let _current = gpu.enter()?;
    let mut address = 0;
    let mut allocated = Ok(());
    poll_until(gpu.timeout, RETRY_INTERVAL, || {
        // SAFETY: the context is current, and the output is a local.
        allocated = unsafe { call!(gpu.driver, cuMemAlloc_v2(&mut address, ALLOCATION_BYTES)) };
        allocated.is_ok()
    });
    allocated?;
    // SAFETY: it has just been allocated, and nothing uses it.
    unsafe { call!(gpu.driver, cuMemFree_v2(address)) }
}

impl Fence for ContextFence {
    fn outcome(&mut self) -> Option<Result<()>> {
        let outcome = self.outcome.get()?.clone();
        // The thread holds the context, and must let go of it before the engine has closed.
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
        Some(outcome)
    }

    fn wait(&mut self) -> Result<()> {
        self.gpu.clone().wait_for_fence(self)
    }
}
