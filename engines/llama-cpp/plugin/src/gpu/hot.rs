//! The experts that stay on a GPU. The core's [`Tier`](understage::unstable::Tier) says which belong there, and this
//! knows which have arrived. A slot is computed from only if both agree, so no failure can leave a stale one.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, Once, RwLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use understage::unstable::Placed;
use understage::unstable::monitor::Monitor;
use understage::unstable::sys::{process, thread};
use understage::{Engine, Lease};

use super::slots::Slots;
use crate::host::Address;
use crate::host::gpu::GpuFailure;
use crate::on_cpu::planes_of;
use crate::{guard, lock};

#[derive(Clone, Copy, Default, PartialEq)]
enum Content {
    #[default]
    Nothing,
    Promised(u32),
    Whole(u32),
}

/// One layer's slots.
pub struct HotSlots {
    layer: u32,
    slots: Slots,
    contents: Vec<Mutex<Content>>,
    monitor: Arc<Monitor>,
}

impl HotSlots {
    pub fn new(layer: u32, slots: Slots, count: usize, monitor: Arc<Monitor>) -> Self {
        Self { layer, slots, contents: (0..count).map(|_| Mutex::default()).collect(), monitor }
    }

    /// Takes the slot from any other expert, and says whether this one has arrived in it.
    ///
    /// # Safety
    ///
    /// The GPU is not computing from these slots.
    pub unsafe fn promise(&self, Placed { expert, slot }: Placed) -> bool {
        let mut content = lock(&self.contents[slot]);
        if *content != Content::Whole(expert) {
            *content = Content::Promised(expert);
        }
        *content == Content::Whole(expert)
    }

    /// Uploads an expert from its lease, unless it has arrived or its slot is no longer promised to it.
    pub fn fill(&self, Placed { expert, slot }: Placed, lease: &Lease) -> Result<()> {
        let mut content = lock(&self.contents[slot]);
        if *content == Content::Promised(expert) {
            // SAFETY: the GPU is given only whole slots, and the lock keeps other uploads out.
            unsafe { self.slots.fill(slot, planes_of(lease, expert)?) };
            *content = Content::Whole(expert);
            self.monitor.count(|stats| stats.expert_uploads += 1);
        }
        Ok(())
    }

    /// The same, from the host's slots or the disk.
    pub fn fetch(&self, placed: Placed, engine: &Engine) -> Result<()> {
        if *lock(&self.contents[placed.slot]) == Content::Promised(placed.expert) {
            self.fill(placed, &engine.acquire_to_copy(self.layer, placed.expert)?)?;
        }
        Ok(())
    }

    /// Only for an expert that has arrived.
    pub fn planes(&self, Placed { expert, slot }: Placed) -> Vec<Address> {
        assert!(*lock(&self.contents[slot]) == Content::Whole(expert), "an expert is not in its slot");
        self.slots.planes(slot)
    }
}

/// Whether the process is ending. An upload holds it for reading, so that the GPU's driver is not torn down under it.
static IS_EXITING: RwLock<bool> = RwLock::new(false);

extern "C" fn stop_uploads() {
    // The wait has a limit because, in a forked process, the lock may be held by a thread that no longer exists.
    let deadline = Instant::now() + Duration::from_secs(1);
    while IS_EXITING.try_write().map(|mut is_exiting| *is_exiting = true).is_err()
        && Instant::now() < deadline
    {
        std::hint::spin_loop();
    }
}

/// A thread that uploads experts while the tokens go on. If it fails or is late, the batch that needs one uploads it.
pub struct Promoter {
    jobs: Option<Sender<(std::sync::Weak<HotSlots>, Placed)>>,
    thread: Option<JoinHandle<()>>,
}

impl Promoter {
    pub fn start(engine: Arc<Engine>) -> Result<Self, GpuFailure> {
        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| process::at_exit(stop_uploads));
        let (jobs, queue) = channel::<(std::sync::Weak<HotSlots>, Placed)>();
        let thread = thread::spawn("understage-gpu", move || {
            for (slots, placed) in queue {
                if let Ok(is_exiting) = IS_EXITING.read()
                    && !*is_exiting
                    && let Some(slots) = slots.upgrade()
                {
                    let _ = guard(|| slots.fetch(placed, &engine));
                }
            }
        });
        let thread =
            thread.map_err(|cause| GpuFailure(format!("there is no thread for its uploads: {cause}")))?;
        Ok(Self { jobs: Some(jobs), thread: Some(thread) })
    }

    /// The slot must be promised to the expert.
    pub fn send(&self, slots: &Arc<HotSlots>, placed: Placed) {
        self.jobs.iter().for_each(|jobs| drop(jobs.send((Arc::downgrade(slots), placed))));
    }
}

impl Drop for Promoter {
    fn drop(&mut self) {
        self.jobs = None;
        self.thread.take().map(JoinHandle::join);
    }
}
