//! A CPU backend of our own.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use anyhow::{Result, ensure};

use super::{Handle, Program, SUCCESS, ggml};

/// A value of `ggml_backend_dev_type`.
pub(super) const CPU: c_int = 0;

/// It says whether the application wants the computation to stop.
pub type AbortCallback = unsafe extern "C" fn(*mut c_void) -> bool;

type SetThreads = unsafe extern "C" fn(Handle, c_int);

type SetThreadPool = unsafe extern "C" fn(Handle, Handle);

/// A `ggml_backend_feature`.
#[repr(C)]
struct Feature {
    name: *const c_char,
    _value: *const c_char,
}

type GetFeatures = unsafe extern "C" fn(Handle) -> *const Feature;

/// ggml's name for the vector instructions that matter most to it on this processor. Wider ones gain far less.
fn wanted_instructions() -> Option<&'static str> {
    let found: &[(bool, &str)] = &[
        #[cfg(target_arch = "x86_64")]
        (is_x86_feature_detected!("avx2"), "AVX2"),
        #[cfg(target_arch = "x86_64")]
        (is_x86_feature_detected!("avx"), "AVX"),
        #[cfg(target_arch = "aarch64")]
        (std::arch::is_aarch64_feature_detected!("dotprod"), "DOTPROD"),
    ];
    found.iter().find(|(is_there, _)| *is_there).map(|&(_, name)| name)
}

static SET_THREAD_POOL: OnceLock<SetThreadPool> = OnceLock::new();

thread_local! {
    /// The pool for the graph that llama.cpp is computing on this thread, if it has one.
    static THREAD_POOL: Cell<Handle> = const { Cell::new(null_mut()) };
}

/// Returns a stand-in for the function with which llama.cpp gives its CPU backend a pool of threads, before each graph.
/// Ours then uses that pool too. Without OpenMP, it would start threads for each small graph while the pool's spin.
///
/// # Safety
///
/// `original` is `ggml_backend_cpu_set_threadpool`.
pub(super) unsafe fn follow_thread_pool(original: *mut c_void) -> *mut c_void {
    unsafe extern "C" fn set_thread_pool(backend: Handle, pool: Handle) {
        THREAD_POOL.set(pool);
        // SAFETY: these are that function's own arguments.
        unsafe { SET_THREAD_POOL.wait()(backend, pool) };
    }
    // SAFETY: the caller's promise.
    SET_THREAD_POOL.get_or_init(|| unsafe { std::mem::transmute::<*mut c_void, SetThreadPool>(original) });
    set_thread_pool as *mut c_void
}

pub struct Cpu {
    backend: Handle,
    set_threads: SetThreads,
}

impl Cpu {
    pub fn device() -> Result<Handle> {
        // SAFETY: this takes no pointer.
        let device = unsafe { (ggml().backend_dev_by_type)(CPU) };
        ensure!(!device.is_null(), "ggml has no CPU backend");
        Ok(device)
    }

    pub fn registry() -> Result<Handle> {
        // SAFETY: the device is ggml's.
        Ok(unsafe { (ggml().backend_dev_backend_reg)(Self::device()?) })
    }

    /// The vector instructions that this processor has, if ggml says that it was built without them.
    pub fn unused_instructions() -> Option<&'static str> {
        let (wanted, registry) = (wanted_instructions()?, Self::registry().ok()?);
        // SAFETY: the registry is ggml's, and that is the function's signature. It gives a list that lasts, and that
        // ends with a null name.
        unsafe {
            let address =
                (ggml().backend_reg_get_proc_address)(registry, c"ggml_backend_get_features".as_ptr());
            let first = std::mem::transmute::<*mut c_void, Option<GetFeatures>>(address)?(registry);
            let mut names = (0..).map(|index| (*first.add(index)).name).take_while(|name| !name.is_null());
            (!first.is_null() && names.all(|name| CStr::from_ptr(name).to_bytes() != wanted.as_bytes()))
                .then_some(wanted)
        }
    }

    /// # Safety
    ///
    /// The registry is valid.
    pub(super) unsafe fn thread_setter(registry: Handle) -> Result<SetThreads> {
        // SAFETY: the caller's promise, and the name is a C string.
        let address = unsafe {
            (ggml().backend_reg_get_proc_address)(registry, c"ggml_backend_set_n_threads".as_ptr())
        };
        ensure!(!address.is_null(), "a backend has no ggml_backend_set_n_threads");
        // SAFETY: that is the function's signature.
        Ok(unsafe { std::mem::transmute::<*mut c_void, SetThreads>(address) })
    }

    pub fn new() -> Result<Self> {
        // SAFETY: the registry and the device are ggml's, and that takes no parameters.
        let (set_threads, backend) = unsafe {
            (Self::thread_setter(Self::registry()?)?, (ggml().backend_dev_init)(Self::device()?, null()))
        };
        ensure!(!backend.is_null(), "cannot start a CPU backend");
        Ok(Self { backend, set_threads })
    }

    /// One that belongs to no context.
    pub fn with_threads(threads: usize) -> Result<Self> {
        let cpu = Self::new()?;
        // SAFETY: the backend is ours.
        unsafe { (cpu.set_threads)(cpu.backend, threads as c_int) };
        Ok(cpu)
    }

    /// llama.cpp calls for this before each graph, just after it has named the pool.
    pub fn set_threads(&mut self, threads: c_int) {
        // SAFETY: the backend is ours, and is given the same pools in the same order as that context's own.
        unsafe {
            (self.set_threads)(self.backend, threads);
            SET_THREAD_POOL.get().inspect(|set| set(self.backend, THREAD_POOL.take()));
        }
    }

    /// # Safety
    ///
    /// The memory that the program's tensors describe is valid, and their shapes suit their operations.
    pub unsafe fn run(&mut self, program: &Program<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let status = unsafe { program.give_to(self.backend, ggml().backend_graph_compute) };
        ensure!(status == SUCCESS, "ggml's CPU backend failed with status {status}");
        Ok(())
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        // SAFETY: the backend is ours.
        unsafe { (ggml().backend_free)(self.backend) };
    }
}
