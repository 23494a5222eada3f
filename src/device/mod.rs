//! Where rows and experts end up: host memory, or an accelerator. The rest of the crate knows an
//! accelerator only as an [`Accelerator`].
//!
//! # Adding a device
//!
//! 1. Add a variant to `Device` in `src/config/`, with its name in text, and map it in both bindings.
//! 2. Implement `Accelerator` in a folder beside `src/device/cuda/`, and return it from `open_accelerator`. The
//!    methods for streams and gates may return an error until you need them. `src/sim/device/` is a small example.
//! 3. A `CopyQueue` must keep each transfer's owner until the device has finished with its memory, also after an
//!    error. If the device does not answer, it must leak the owner.
//! 4. For streams, add a public handle like `CudaStream`, and methods that take it.
//! 5. Run the comparisons with the oracle in `tests/engine/cuda/mod.rs` on the new device.

mod context;
pub(crate) mod cuda;
mod doorbell;
mod host;
mod transfer;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use context::DeviceContext;
pub use cuda::CudaStream;
pub(crate) use doorbell::{Doorbell, DoorbellState, Mismatch};
pub(crate) use transfer::{BLANK_ROW, CopyQueue, EndedTransfer, RowTransfer, Transfer, TransferOwner};

use crate::checkpoint::Table;
use crate::codec::Dtype;
use crate::config::Device;
use crate::error::{Result, ensure};
use crate::memory::{Buffer, Registration};

/// A device with memory and streams of its own, such as a GPU.
pub(crate) trait Accelerator: Send + Sync {
    /// Where it is on the PCI bus, as sysfs spells it.
    fn pci_address(&self) -> Result<String>;

    /// Whether its memory is taken from host memory.
    fn is_integrated(&self) -> Result<bool>;

    fn free_bytes(&self) -> Result<u64>;

    /// Zeroed memory on the accelerator.
    fn allocate(&self, len: usize) -> Result<Buffer>;

    /// Lets it read and write this host memory directly. Drop the result before the memory is freed.
    fn register(&self, memory: &mut [u8]) -> Result<Box<dyn Registration>>;

    /// Whether registered memory is kept out of swap.
    fn registering_locks(&self) -> Result<bool>;

    /// A queue for up to `capacity` transfers at once, which can decode rows of `tables`. With a capacity
    /// of 0, each transfer is waited for. A fallback is added to `warnings`.
    fn copy_queue(
        &self,
        capacity: usize,
        tables: &[Table],
        warnings: &mut Vec<String>,
    ) -> Result<Box<dyn CopyQueue>>;

    /// Marks the end of the work that `stream` holds now. `None` if that work has finished.
    fn fence(&self, stream: Stream) -> Result<Option<Box<dyn Fence>>>;

    /// Marks the end of the work that all streams hold now. It costs far more than [`Self::fence`], but it
    /// touches none of them, so they may be being captured or be destroyed.
    fn fence_all_streams(&self) -> Box<dyn Fence>;

    /// Makes a request's writes wait for the work that `stream` holds now. `None` if that work has finished.
    fn sync_with(&self, stream: Stream) -> Result<Option<Box<dyn StreamSync>>>;

    /// Enqueues a copy of a few bytes on `stream`.
    fn write_on(&self, stream: Stream, bytes: Vec<u8>, to: &mut Buffer) -> Result<()>;

    /// The accelerator's side of a graph gate.
    fn gate(&self, spec: GateSpec<'_>) -> Result<Arc<dyn DeviceGate>>;
}

/// Which accelerator to open.
#[derive(Clone, Copy)]
pub(crate) struct DeviceOptions {
    pub device: Device,
    /// The handle of a driver context of the application's, to work in. It outlives all that comes from
    /// the accelerator.
    pub context: Option<usize>,
    /// How long closing waits for the accelerator.
    pub timeout: Duration,
}

/// Opens one of this machine's accelerators. The host needs none.
pub(crate) fn open_accelerator(options: DeviceOptions) -> Result<Option<Arc<dyn Accelerator>>> {
    match options.device {
        Device::Host => {
            ensure!(options.context.is_none(), Config, "a CUDA context is given, but device is \"host\"");
            Ok(None)
        }
        Device::Cuda(ordinal) => Ok(Some(Arc::new(cuda::Cuda::open(ordinal, options)?))),
    }
}

/// The handle of a queue of work on an accelerator. Only that accelerator can use it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stream(pub usize);

/// A point in one of the application's streams, or in all of them.
pub(crate) trait Fence: Send + Sync {
    /// `None` until the stream has got there. An error means that this can never be known. It does not wait.
    fn outcome(&mut self) -> Option<Result<()>>;

    /// Waits until the stream has got there, or for the accelerator's timeout. After an error it may not have.
    fn wait(&mut self) -> Result<()>;
}

/// Places one request's writes in a stream of the application's, though they run on a stream of ours.
pub(crate) trait StreamSync: Send + Sync {
    /// Call it before enqueueing a write on `ours`. The write then waits for the application's earlier work.
    fn before_write(&self, ours: Stream) -> Result<()>;

    /// Call it after enqueueing that write.
    fn after_write(&self, ours: Stream) -> Result<()>;

    /// Makes the application's stream wait for the writes. After an error they have finished.
    fn hand_over(&self) -> Result<()>;
}

/// What a gate's kernel reads. The application's graphs keep these addresses.
pub(crate) struct GateSpec<'a> {
    pub table: &'a Table,
    /// The accelerator's address of the stored rows.
    pub rows: usize,
    /// The accelerator's address of the index, which picks one of those rows for each output row.
    pub index: usize,
    pub heads: usize,
    pub dtype: Dtype,
    pub doorbell: Arc<Doorbell>,
    /// Whether a stream may wait at the doorbell, if the accelerator can do that.
    pub may_wait: bool,
}

/// The stream operations of a graph gate. [`Doorbell`] describes how they fit together.
pub(crate) trait DeviceGate: Send + Sync {
    /// Whether a stream waits for the rows. If not, they must be staged before the launch.
    fn stream_waits(&self) -> bool;

    /// Enqueues a replay on `stream`, which is usually being captured. It writes `lines` lines to `out`,
    /// `stride` bytes apart.
    ///
    /// # Safety
    /// `out` has room for that. It, this gate and the memory in its [`GateSpec`] outlive every replay.
    unsafe fn record(&self, stream: Stream, out: &Buffer, lines: usize, stride: usize) -> Result<()>;

    /// Makes the doorbell show `step` once `stream` has finished all that it holds now.
    fn announce(&self, step: u32, stream: Stream) -> Result<()>;

    /// Waits for every replay that has been launched, on any stream.
    fn wait_for_replays(&self) -> Result<()>;
}
