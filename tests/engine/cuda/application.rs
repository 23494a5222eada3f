//! An application's own calls to the fake driver, and the driver's controls.

use std::ffi::{CString, c_void};
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use understage::{Buffer, CudaStream, Device};

use crate::support::wait_until;

type Function =
    extern "C" fn(usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize) -> usize;

/// Every argument and result of the calls that are made here fits a register.
fn call<const N: usize>(name: &str, arguments: [usize; N]) -> usize {
    let name = CString::new(name).unwrap();
    let mut all = [0; 11];
    all[..N].copy_from_slice(&arguments);
    // SAFETY: the symbol is a C function of up to eleven integers or pointers, which the callers get right.
    unsafe {
        let symbol = libc::dlsym(libc::dlopen(c"libcuda.so".as_ptr(), libc::RTLD_NOW), name.as_ptr());
        assert!(!symbol.is_null(), "{name:?}");
        let function: Function = std::mem::transmute(symbol);
        function(all[0], all[1], all[2], all[3], all[4], all[5], all[6], all[7], all[8], all[9], all[10])
    }
}

pub fn status_of<const N: usize>(name: &str, arguments: [usize; N]) -> u32 {
    call(name, arguments) as u32
}

fn cuda<const N: usize>(name: &str, arguments: [usize; N]) {
    assert_eq!(status_of(name, arguments), 0, "{name}");
}

/// The handle that a call writes through its first argument.
pub fn make(name: &str, argument: usize) -> usize {
    let mut handle = 0usize;
    cuda(name, [(&raw mut handle).expose_provenance(), argument, 0]);
    handle
}

/// Makes the `n`th call of that name from now fail.
pub fn fail_call(name: &str, n: usize) {
    let name = CString::new(name).unwrap();
    call("fakeCudaFailCall", [name.as_ptr().expose_provenance(), n]);
}

/// Withdraws the fault of [`fail_call`], and says whether it had happened.
pub fn end_fault() -> bool {
    call("fakeCudaEndFault", []) != 0
}

pub fn live_objects() -> usize {
    call("fakeCudaLiveObjects", [])
}

pub fn held_streams() -> usize {
    call("fakeCudaHeldStreams", [])
}

/// Graphs that are captured from now on do not wait for values.
pub fn lose_captured_waits() {
    call("fakeCudaLoseCapturedWaits", []);
}

/// While graphs are paused, those that are launched do not start.
pub fn pause_graphs(pause: bool) {
    call("fakeCudaPauseGraphs", [pause.into()]);
}

/// An executable graph, which lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Graph(usize);

pub fn current_context() -> usize {
    make("cuCtxGetCurrent", 0)
}

/// A stream and a megabyte in the primary context, which is made current. They last as long as the process.
pub struct Application {
    ordinal: usize,
    context: usize,
    stream: usize,
    memory: usize,
}

const REGION_BYTES: usize = 128 << 10;

impl Application {
    pub fn new() -> Self {
        Self::on_device(0)
    }

    pub fn on_device(ordinal: usize) -> Self {
        cuda("cuInit", [0]);
        let context = make("cuDevicePrimaryCtxRetain", ordinal);
        cuda("cuCtxSetCurrent", [context]);
        let stream = make("cuStreamCreate", 1);
        Self { ordinal, context, stream, memory: make("cuMemAlloc_v2", 8 * REGION_BYTES) }
    }

    pub fn context(&self) -> usize {
        self.context
    }

    pub fn make_current(&self) {
        cuda("cuCtxSetCurrent", [self.context]);
    }

    /// Captures what `body` enqueues on the stream, in the strictest mode. The capture must stay valid.
    pub fn capture(&self, body: impl FnOnce()) -> Graph {
        let mut graph = 0usize;
        cuda("cuStreamBeginCapture_v2", [self.stream, 0]);
        body();
        cuda("cuStreamEndCapture", [self.stream, (&raw mut graph).expose_provenance()]);
        Graph(make("cuGraphInstantiateWithFlags", graph))
    }

    pub fn launch(&self, graph: Graph) {
        cuda("cuGraphLaunch", [graph.0, self.stream]);
    }

    pub fn stream(&self) -> CudaStream {
        // SAFETY: no test destroys it before its calls, requests and leases have ended.
        unsafe { CudaStream::from_raw(with_exposed_provenance_mut::<c_void>(self.stream)) }
    }

    /// One of the eight equal parts of its device memory.
    pub fn region(&self, index: usize) -> Buffer {
        let device = Device::Cuda(self.ordinal);
        // SAFETY: it is never freed, and is touched only in the stream's order.
        unsafe { Buffer::from_raw_parts(self.memory + index * REGION_BYTES, REGION_BYTES, device) }
    }

    pub fn overwrite_regions(&self) {
        cuda("cuMemsetD8Async", [self.memory, 0xEE, 8 * REGION_BYTES, self.stream]);
    }

    /// Waits for the stream, even if this is the call that is made to fail.
    pub fn wait(&self) {
        call("cuStreamSynchronize", [self.stream]);
    }

    /// The first `len` bytes of a region, once the stream has done its work.
    pub fn read(&self, index: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        let to = bytes.as_mut_ptr().expose_provenance();
        cuda("cuMemcpyDtoHAsync_v2", [to, self.region(index).address(), len, self.stream]);
        bytes
    }

    /// Enqueues a kernel that does nothing for `time`. Unlike a held stream, it stalls no copy on another.
    pub fn keep_busy(&self, time: Duration) {
        let module = make("cuModuleLoadData", c".entry read_slots".as_ptr().expose_provenance());
        let mut kernel = 0usize;
        let name = c"read_slots".as_ptr().expose_provenance();
        cuda("cuModuleGetFunction", [(&raw mut kernel).expose_provenance(), module, name]);
        // The `ReadArguments` of read_slots.cu.
        let arguments = [0, 0, 0, 0, time.as_nanos() as u64];
        let parameters = [arguments.as_ptr().expose_provenance()];
        let parameters = parameters.as_ptr().expose_provenance();
        cuda("cuLaunchKernel", [kernel, 1, 1, 1, 1, 1, 1, 0, self.stream, parameters, 0]);
    }

    /// Keeps the stream busy for longer than any test runs.
    pub fn stall(&self) {
        self.keep_busy(Duration::from_secs(3600));
    }

    /// Enqueues a copy of device memory to the start of `to`.
    pub fn copy(&self, from: &Buffer, to: &Buffer) {
        cuda("cuMemcpyDtoDAsync_v2", [to.address(), from.address(), from.len(), self.stream]);
    }

    /// Runs `during` while the stream is being captured in global mode. The capture must stay whole.
    pub fn while_capturing<T>(&self, during: impl FnOnce() -> T) -> T {
        cuda("cuStreamBeginCapture_v2", [self.stream, 0]);
        let outcome = during();
        let mut graph = 0usize;
        cuda("cuStreamEndCapture", [self.stream, (&raw mut graph).expose_provenance()]);
        cuda("cuGraphDestroy", [graph]);
        outcome
    }

    /// What the stream holds still runs.
    pub fn destroy_stream(self) {
        cuda("cuStreamDestroy_v2", [self.stream]);
    }

    /// Runs `during` while the stream waits for a word that only this call then sets.
    pub fn hold_stream(&self, during: impl FnOnce()) {
        let word = make("cuMemHostAlloc", 8);
        let mut mapped = 0usize;
        // SAFETY: the word is aligned, and the driver reads it atomically.
        let flag = unsafe { AtomicU64::from_ptr(with_exposed_provenance_mut(word)) };
        flag.store(0, SeqCst);
        cuda("cuMemHostGetDevicePointer_v2", [(&raw mut mapped).expose_provenance(), word, 0]);
        cuda("cuStreamWaitValue64_v2", [self.stream, mapped, 1, 0]);
        wait_until("the stream waits for the word", || held_streams() > 0);
        during();
        flag.store(1, SeqCst);
        cuda("cuMemFreeHost", [word]);
    }
}
