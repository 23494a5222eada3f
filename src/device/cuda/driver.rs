//! The CUDA driver calls that we use, resolved at run time.
//!
//! cudarc supplies only the types. Its wrappers panic on a missing symbol and return an enum that lacks
//! newer drivers' codes, so each call is resolved here, returning `u32`.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUgraph, CUgraphExec, CUmodule, CUstream,
};
use libloading::Library;

use crate::error::{Result, ensure, error};

const STUB_LIBRARY: u32 = 34;
pub(crate) const NOT_READY: u32 = 600;
pub(crate) const STREAM_NON_BLOCKING: u32 = 1;
pub(super) const CAPTURE_MODE_RELAXED: u32 = 2;
pub(crate) const ATTRIBUTE_INTEGRATED: u32 = 18;

/// Loads the driver for the life of the process.
pub(crate) fn load_library() -> Result<ManuallyDrop<Library>> {
    // The driver's own name comes first, because the toolkit has a stub that is called libcuda.so.
    // SAFETY: loading the driver runs only its own initialisers.
    let library = unsafe { Library::new("libcuda.so.1").or_else(|_| Library::new("libcuda.so")) };
    library.map(ManuallyDrop::new).map_err(|_| {
        error!(
            Device,
            "device \"cuda\" needs the NVIDIA driver, but libcuda.so.1 cannot be loaded; \
             install the driver or use device \"host\""
        )
    })
}

/// Declares a table of calls.
macro_rules! driver_calls {
    ($table:ident: $($name:ident($($argument:ty),*);)+) => {
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> u32,)+
        }

        impl $table {
            pub fn load() -> $crate::error::Result<Self> {
                let library = $crate::device::cuda::driver::load_library()?;
                Ok(Self {$(
                    // SAFETY: the signature is the one in cuda.h.
                    $name: *unsafe { library.get(stringify!($name).as_bytes()) }.map_err(|_| {
                        let name = stringify!($name);
                        $crate::error::error!(Device, "the CUDA driver lacks {name}; expected version 12.0 or later")
                    })?,
                )+})
            }
        }
    };
}

driver_calls! {
    Driver:
    cuGetErrorName(u32, *mut *const c_char);
    cuInit(c_uint);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice);
    cuDeviceGetAttribute(*mut c_int, c_uint, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxSynchronize();
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamSynchronize(CUstream);
    cuStreamQuery(CUstream);
    cuStreamBeginCapture_v2(CUstream, c_uint);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuStreamIsCapturing(CUstream, *mut c_uint);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamWaitValue64_v2(CUstream, CUdeviceptr, u64, c_uint);
    cuStreamWriteValue32_v2(CUstream, CUdeviceptr, u32, c_uint);
    cuStreamWriteValue64_v2(CUstream, CUdeviceptr, u64, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventSynchronize(CUevent);
    cuEventDestroy_v2(CUevent);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuGraphExecDestroy(CUgraphExec);
    cuGraphDestroy(CUgraph);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuModuleUnload(CUmodule);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void
    );
}

impl Driver {
    pub fn check(&self, call: &str, status: u32) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        ensure!(
            status != STUB_LIBRARY,
            Device,
            "device \"cuda\" needs the NVIDIA driver, but the library that was loaded is the CUDA toolkit's stub; \
             install the driver, or take the stub's folder out of LD_LIBRARY_PATH"
        );
        let mut name = std::ptr::null();
        // SAFETY: on success the driver points `name` at a static C string.
        let name = unsafe { ((self.cuGetErrorName)(status, &mut name) == 0).then(|| CStr::from_ptr(name)) };
        let name = name.unwrap_or(c"an unknown error").to_string_lossy();
        Err(error!(Device, "CUDA call {call} failed with {name} ({status})"))
    }

    pub fn attribute(&self, attribute: u32, device: CUdevice) -> Result<c_int> {
        let mut value = 0;
        // SAFETY: the output is a local.
        let status = unsafe { (self.cuDeviceGetAttribute)(&mut value, attribute, device) };
        self.check("cuDeviceGetAttribute", status)?;
        Ok(value)
    }
}

/// Makes a driver call, inside the caller's `unsafe` block, and names it if it fails.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}

pub(crate) use call;
#[allow(unused_imports, reason = "the self-test declares a table of its own")]
pub(crate) use driver_calls;
