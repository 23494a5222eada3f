//! A CPU backend of our own.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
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
