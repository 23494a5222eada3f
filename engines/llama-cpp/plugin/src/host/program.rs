//! The small graphs that the plug-in has ggml compute, on the CPU or on a GPU.

use std::collections::LinkedList;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use super::functions::ContextOptions;
use super::tensor::{F32, I32};
use super::{Address, Handle, Node, Tensor, ggml};

/// Work for each of the CPU backend's threads. It is given the thread's index, and their number. It must not panic.
type Task<'a> = Box<dyn Fn(usize, usize) + Sync + 'a>;

/// Tensors to compute, in order. They are linked only by the memory that they describe.
#[derive(Default)]
pub struct Program<'a> {
    /// Lists, so that nothing in them ever moves.
    tensors: LinkedList<Tensor>,
    tasks: LinkedList<Task<'a>>,
    steps: Vec<*mut Tensor>,
}

/// A node of each operation that we add to llama.cpp's own, for [`Program::add`]. Their numbers differ between versions.
pub struct Operations {
    pub add: Tensor,
    pub multiply: Tensor,
    pub copy: Tensor,
    pub get_rows: Tensor,
    pub product: Tensor,
    task: Tensor,
}

pub fn operations() -> &'static Operations {
    static OPERATIONS: OnceLock<Operations> = OnceLock::new();
    const ALL_THREADS: c_int = -1;
    let call = ggml();
    // SAFETY: the context has room for these tensors. The pointers in the copies are never followed.
    OPERATIONS.get_or_init(|| unsafe {
        let context = (call.init)(ContextOptions::new(1 << 16));
        let [floats, ids] =
            [F32, I32].map(|element_type| (call.new_tensor_3d)(context, element_type, 1, 1, 1));
        let none = std::ptr::null_mut();
        let operations = Operations {
            add: *(call.add)(context, floats, floats),
            multiply: *(call.mul)(context, floats, floats),
            copy: *(call.cont)(context, floats),
            get_rows: *(call.get_rows)(context, floats, ids),
            product: *(call.mul_mat)(context, floats, floats),
            task: *(call.custom_4d)(context, F32, 1, 1, 1, 1, none, 0, run_task, ALL_THREADS, none.cast()),
        };
        (call.free)(context);
        operations
    })
}

unsafe extern "C" fn run_task(node: *const Tensor, thread: c_int, threads: c_int, _: *mut c_void) {
    // SAFETY: `add_task` made the node, with a task as its data, and its program is being run.
    let task = unsafe { &*(*node).data.cast::<Task<'_>>() };
    task(thread as usize, threads as usize);
}

impl<'a> Program<'a> {
    /// Computes one of llama.cpp's nodes just as it stands.
    pub fn of(node: Node<'_>) -> Self {
        let mut program = Self::default();
        let step = program.keep(*node);
        program.steps.push(step);
        program
    }

    fn keep(&mut self, tensor: Tensor) -> *mut Tensor {
        self.tensors.push_back(tensor);
        self.tensors.back_mut().expect("it was just added")
    }

    /// Computes `result` from `sources`, with the operation of the node `like`.
    pub fn add(&mut self, like: &Tensor, result: Tensor, sources: impl IntoIterator<Item = Tensor>) {
        let mut step = result.computed_like(like);
        for (pointer, source) in step.sources.iter_mut().zip(sources) {
            *pointer = self.keep(source);
        }
        let step = self.keep(step);
        self.steps.push(step);
    }

    /// Only for the CPU.
    pub fn add_task(&mut self, task: impl Fn(usize, usize) + Sync + 'a) {
        self.tasks.push_back(Box::new(task));
        let task = Address::of(self.tasks.back().expect("it was just added"));
        self.add(&operations().task, Tensor::floats(1, 1, task), []);
    }

    /// Its steps so many times over, for timing them.
    pub fn repeated(mut self, times: usize) -> Self {
        self.steps = self.steps.repeat(times);
        self
    }

    pub(super) fn steps(&self) -> impl Iterator<Item = Node<'_>> {
        // SAFETY: the program keeps each step, and its sources are its own or those of a graph that is being computed.
        self.steps.iter().map(|&step| unsafe { Node::new(step) })
    }

    /// Gives a backend's function the program as one of ggml's graphs, and returns its status.
    ///
    /// # Safety
    ///
    /// The backend can use the memory that the tensors describe, and their shapes suit their operations.
    pub(super) unsafe fn give_to(
        &self,
        backend: Handle,
        compute: unsafe extern "C" fn(Handle, Handle) -> c_int,
    ) -> c_int {
        let (call, steps) = (ggml(), self.steps.len());
        // SAFETY: the caller's promise. The context has room for a graph of that many nodes, and outlives the call.
        unsafe {
            let context = (call.init)(ContextOptions::new((call.graph_overhead_custom)(steps, false)));
            let graph = (call.new_graph_custom)(context, steps, false);
            self.steps.iter().for_each(|&step| (call.graph_add_node)(graph, step));
            let status = compute(backend, graph);
            (call.free)(context);
            status
        }
    }
}
