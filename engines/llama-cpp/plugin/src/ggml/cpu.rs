//! A CPU backend of our own, and the small graphs that it computes.

use std::collections::LinkedList;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::{null, null_mut};

use anyhow::{Result, ensure};

use super::{CPU_DEVICE, ContextOptions, Handle, Node, SUCCESS, Tensor, ggml};

/// It says whether the application wants the computation to stop.
pub type AbortCallback = unsafe extern "C" fn(*mut c_void) -> bool;

pub struct Cpu {
    backend: Handle,
    set_threads: unsafe extern "C" fn(Handle, c_int),
}

/// Tensors to compute, in order, and the descriptions of their sources.
#[derive(Default)]
pub struct Program {
    /// A list, so that the tensors never move.
    tensors: LinkedList<Tensor>,
    steps: Vec<*mut Tensor>,
}

impl Program {
    /// Keeps a description, and returns its address for use as a source.
    pub fn add(&mut self, tensor: Tensor) -> *const Tensor {
        self.tensors.push_back(tensor);
        self.tensors.back().expect("it was just added")
    }

    /// The same for a tensor that is to be computed.
    pub fn add_step(&mut self, tensor: Tensor) -> *const Tensor {
        let step = self.add(tensor);
        self.steps.push(step.cast_mut());
        step
    }

    /// Computes one of llama.cpp's nodes just as it stands.
    pub fn of(node: Node<'_>) -> Self {
        let mut program = Self::default();
        program.add_step(*node);
        program
    }
}

impl Cpu {
    /// The registry of ggml's CPU backend.
    pub fn registry() -> Result<Handle> {
        // SAFETY: this takes no pointer.
        let device = unsafe { (ggml().call.backend_dev_by_type)(CPU_DEVICE) };
        ensure!(!device.is_null(), "ggml has no CPU backend; load that before the plug-in");
        // SAFETY: the device is ggml's.
        Ok(unsafe { (ggml().call.backend_dev_backend_reg)(device) })
    }

    pub fn new() -> Result<Self> {
        const SET_THREADS: &CStr = c"ggml_backend_set_n_threads";
        let call = &ggml().call;
        // SAFETY: the registry is ggml's, and the name is a C string.
        let address = unsafe { (call.backend_reg_get_proc_address)(Self::registry()?, SET_THREADS.as_ptr()) };
        ensure!(!address.is_null(), "ggml's CPU backend has no {SET_THREADS:?}");
        // SAFETY: there is a CPU device, and it takes no parameters.
        let backend = unsafe { (call.backend_dev_init)((call.backend_dev_by_type)(CPU_DEVICE), null()) };
        ensure!(!backend.is_null(), "cannot start a CPU backend");
        // SAFETY: that is the function's signature.
        let set_threads =
            unsafe { std::mem::transmute::<*mut c_void, unsafe extern "C" fn(Handle, c_int)>(address) };
        Ok(Self { backend, set_threads })
    }

    pub fn set_threads(&mut self, threads: c_int) {
        // SAFETY: the backend is ours.
        unsafe { (self.set_threads)(self.backend, threads) };
    }

    /// # Safety
    ///
    /// The memory that the program's tensors describe is valid, and their shapes suit their operations.
    pub unsafe fn run(&mut self, program: &Program) -> Result<()> {
        let call = &ggml().call;
        let steps = program.steps.len();
        // SAFETY: the context has room for a graph of that many nodes, and outlives its computation.
        let status = unsafe {
            let bytes = (call.graph_overhead_custom)(steps, false);
            let context = (call.init)(ContextOptions { bytes, memory: null_mut(), leaves_data_out: true });
            let graph = (call.new_graph_custom)(context, steps, false);
            program.steps.iter().for_each(|&step| (call.graph_add_node)(graph, step));
            let status = (call.backend_graph_compute)(self.backend, graph);
            (call.free)(context);
            status
        };
        ensure!(status == SUCCESS, "ggml's CPU backend failed with status {status}");
        Ok(())
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        // SAFETY: the backend is ours.
        unsafe { (ggml().call.backend_free)(self.backend) };
    }
}
