//! What an engine takes from the machine that it runs on. It is passed in when the engine is built.

use std::sync::Arc;

use crate::device::{Accelerator, DeviceOptions, open_accelerator};
use crate::error::Result;
use crate::io::{Storage, SystemStorage};
use crate::memory::{HostMemory, SystemMemory};
use crate::runtime::scheduler::{Scheduler, SystemScheduler};
use crate::time::{Clock, SystemClock, Timeouts};

/// Returns `None` for the host.
type OpenAccelerator = dyn Fn(DeviceOptions) -> Result<Option<Arc<dyn Accelerator>>>;

pub(crate) struct Platform {
    pub storage: Arc<dyn Storage>,
    pub open_accelerator: Box<OpenAccelerator>,
    pub memory: Arc<dyn HostMemory>,
    pub scheduler: Arc<dyn Scheduler>,
    pub clock: Arc<dyn Clock>,
    pub timeouts: Timeouts,
}

impl Platform {
    /// This machine.
    pub fn system() -> Self {
        Self {
            storage: Arc::new(SystemStorage),
            open_accelerator: Box::new(open_accelerator),
            memory: Arc::new(SystemMemory),
            scheduler: Arc::new(SystemScheduler),
            clock: Arc::new(SystemClock),
            timeouts: Timeouts::default(),
        }
    }
}
