//! An application's own calls to the fake driver, and the driver's controls.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use understage::{Buffer, CudaStream, Device};

use crate::support::wait_until;

/// Every argument and result of the calls that are made here fits a register.
fn call<const N: usize>(name: &str, arguments: [usize; N]) -> usize {
    let name = CString::new(name).unwrap();
    let mut all = [0; 4];
    all[..N].copy_from_slice(&arguments);
    // SAFETY: the symbol is a C function of up to four integers or pointers, which the callers get right.
    unsafe {
        let symbol = libc::dlsym(libc::dlopen(c"libcuda.so".as_ptr(), libc::RTLD_NOW), name.as_ptr());
        assert!(!symbol.is_null(), "{name:?}");
        let function: extern "C" fn(usize, usize, usize, usize) -> usize = std::mem::transmute(symbol);
        function(all[0], all[1], all[2], all[3])
    }
}

fn cuda<const N: usize>(name: &str, arguments: [usize; N]) {
    assert_eq!(call(name, arguments) as u32, 0, "{name}");
}

/// The handle that a call writes through its first argument.
fn make(name: &str, argument: usize) -> usize {
    let mut handle = 0usize;
    cuda(name, [(&raw mut handle).expose_provenance(), argument, 0]);
    handle
}

/// Makes the `n`th driver call from now fail. With 0, no call fails.
pub fn fail_call(n: usize) {
    call("fakeCudaFailCall", [n]);
}

pub fn failed_call() -> Option<String> {
    let name = with_exposed_provenance::<c_char>(call("fakeCudaFailedCall", []));
    // SAFETY: it is a static string.
    (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_str().unwrap().to_owned())
}

pub fn live_objects() -> usize {
    call("fakeCudaLiveObjects", [])
}

pub fn held_streams() -> usize {
    call("fakeCudaHeldStreams", [])
}

pub fn current_context() -> usize {
    make("cuCtxGetCurrent", 0)
}

/// A stream and a megabyte in the primary context, which is made current. They last as long as the process.
pub struct Application {
    stream: usize,
    memory: usize,
}

const REGION_BYTES: usize = 128 << 10;

impl Application {
    pub fn new() -> Self {
        cuda("cuInit", [0]);
        cuda("cuCtxSetCurrent", [make("cuDevicePrimaryCtxRetain", 0)]);
        Self { stream: make("cuStreamCreate", 1), memory: make("cuMemAlloc_v2", 8 * REGION_BYTES) }
    }

    pub fn stream(&self) -> CudaStream {
        // SAFETY: it is never destroyed.
        unsafe { CudaStream::from_raw(with_exposed_provenance_mut::<c_void>(self.stream)) }
    }

    /// One of the eight equal parts of its device memory.
    pub fn region(&self, index: usize) -> Buffer {
        // SAFETY: it is never freed, and is touched only in the stream's order.
        unsafe { Buffer::from_raw_parts(self.memory + index * REGION_BYTES, REGION_BYTES, Device::Cuda(0)) }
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
