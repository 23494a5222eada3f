//! One llama.cpp context's backend. It computes a *split*: a run of nodes that we have claimed.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use understage::{Dtype, Engine, Error, ErrorKind, Rows};

use crate::chain::Chain;
use crate::ggml::{ABORTED, AbortCallback, FAILED, Handle, Node, Program, SUCCESS, Tensor, ggml};
use crate::models::{self, Role};
use crate::names::{name, word};
use crate::workspace::{Aborted, Workspace};
use crate::{engines, guard, guard_and_report, loading, messages, report};

static GUID: [u8; 16] = *b"understage.ggml\0";
static CONTEXTS: AtomicU64 = AtomicU64::new(0);

/// What ggml's backend points to.
struct Backend(Workspace);

impl Backend {
    /// # Safety
    ///
    /// The nodes are a split that ggml wants computed now.
    unsafe fn compute(&mut self, split: &[Node<'_>]) -> Result<()> {
        let engines = engines::open(|| working_bytes(split))?;
        let mut rest = split;
        while let Some(&node) = rest.first() {
            let mut length = 1;
            match models::served_by(node).filter(|_| node.is_to_be_computed()) {
                Some(served) => {
                    let model = engines.of(served.model)?;
                    match served.role {
                        // SAFETY: the earlier nodes have been computed.
                        Role::Table(table) => unsafe { self.get_rows(node, &model.engine, table) }?,
                        Role::Experts { layer, .. } => {
                            let chain = Chain::at_start_of(rest, served.model, layer)?;
                            length = chain.length();
                            // SAFETY: as above.
                            unsafe { chain.compute(&mut self.0, model) }?;
                        }
                    }
                }
                // SAFETY: as above.
                None if node.is_to_be_computed() => unsafe { self.0.cpu.run(&Program::of(node)) }?,
                None => {}
            }
            rest = &rest[length..];
        }
        Ok(())
    }

    /// Fetches the rows as they are stored, and has ggml look them up in that small table instead of the large one.
    ///
    /// # Safety
    ///
    /// The node's sources have been computed.
    unsafe fn get_rows(&mut self, node: Node<'_>, engine: &Engine, table: usize) -> Result<()> {
        self.0.check_abort()?;
        let (whole, ids) = node.source(0).zip(node.source(1)).context("a look-up has no ids")?;
        // SAFETY: the caller's promise.
        let ids = unsafe { ids.read_ids() };
        // A negative id becomes one that is too large, which the engine refuses.
        let row_ids: Vec<u64> = ids.iter().map(|&id| id as u64).collect();
        let mut rows = vec![0; ids.len() * whole.strides[1]];
        engine.rows(&Rows::new(table, &row_ids, Dtype::Raw), &mut rows)?;

        let positions: Vec<i32> = (0..).take(ids.len()).collect();
        let mut small = whole.at(rows.as_ptr());
        small.shape[1] = ids.len() as i64;
        let mut program = Program::default();
        let mut look_up = *node;
        look_up.sources[0] = program.add(small);
        look_up.sources[1] = program.add(Tensor::ids([ids.len(), 1], positions.as_ptr()));
        program.add_step(look_up);
        // SAFETY: a table has two dimensions, so its ids have one. Only the table and the ids' values have changed.
        unsafe { self.0.cpu.run(&program) }
    }
}

/// About what llama.cpp has allocated for its contexts' intermediate results. Little of it is resident at first.
fn working_bytes(split: &[Node<'_>]) -> u64 {
    let tensors = split.iter().flat_map(|&node| node.all_sources().chain([node]));
    let mut buffers: Vec<_> = tensors.filter(|tensor| !tensor.is_weight()).filter_map(Node::buffer).collect();
    buffers.sort_unstable();
    buffers.dedup();
    buffers.iter().map(|&(_, bytes)| bytes as u64).sum::<u64>() * CONTEXTS.load(Ordering::Relaxed)
}

/// A `ggml_backend` is a GUID, the table, the device and a context.
fn words() -> usize {
    ggml().layout.backend_functions + 3
}

/// # Safety
///
/// The handle came from [`new`], and llama.cpp uses it on one thread at a time.
unsafe fn state(backend: Handle) -> *mut Backend {
    // SAFETY: the caller's promise.
    unsafe { backend.cast::<*mut Backend>().add(words() - 1).read() }
}

pub extern "C" fn new(device: Handle, _parameters: *const c_void) -> Handle {
    let backend = guard(|| {
        loading::end();
        // The new context is about to take memory, so the slots are sized again when it has.
        engines::close();
        let state = Box::new(Backend(Workspace::new()?));
        let mut backend = vec![0; words()].into_boxed_slice();
        backend[0] = GUID.as_ptr() as usize;
        let table = &mut backend[1..];
        table[0] = word!(name);
        table[1] = word!(free);
        table[ggml().layout.graph_compute] = word!(compute);
        backend[words() - 2] = device as usize;
        backend[words() - 1] = Box::into_raw(state) as usize;
        CONTEXTS.fetch_add(1, Ordering::Relaxed);
        Ok(Box::into_raw(backend).cast())
    });
    backend.inspect_err(report::refuse).unwrap_or(null_mut())
}

unsafe extern "C" fn free(backend: Handle) {
    CONTEXTS.fetch_sub(1, Ordering::Relaxed);
    // SAFETY: `new` made both boxes, and ggml frees a backend once.
    unsafe {
        drop(Box::from_raw(state(backend)));
        drop(Box::from_raw(std::ptr::slice_from_raw_parts_mut(backend.cast::<usize>(), words())));
    }
}

pub unsafe extern "C" fn set_threads(backend: Handle, threads: c_int) {
    // SAFETY: llama.cpp passes our backend.
    unsafe { &mut *state(backend) }.0.cpu.set_threads(threads);
}

pub unsafe extern "C" fn set_abort_callback(
    backend: Handle,
    callback: Option<AbortCallback>,
    data: *mut c_void,
) {
    // SAFETY: llama.cpp passes our backend.
    unsafe { &mut *state(backend) }.0.abort = callback.map(|callback| (callback, data));
}

unsafe extern "C" fn compute(backend: Handle, graph: Handle) -> c_int {
    let call = &ggml().call;
    // SAFETY: ggml passes our backend, and a split whose nodes are valid during the call.
    let outcome = guard(|| unsafe {
        let nodes = (0..(call.graph_n_nodes)(graph)).map(|index| Node::new((call.graph_node)(graph, index)));
        (*state(backend)).compute(&nodes.collect::<Vec<_>>())
    });
    guard_and_report(report::save_now_and_then);
    match outcome {
        Ok(()) => SUCCESS,
        Err(error) if error.is::<Aborted>() => ABORTED,
        Err(error) => {
            messages::error(&error);
            // The next computation opens a new engine in place of one that has stopped.
            if error.downcast_ref().is_some_and(|error: &Error| error.kind() == ErrorKind::Stopped) {
                guard_and_report(engines::close);
            }
            FAILED
        }
    }
}
