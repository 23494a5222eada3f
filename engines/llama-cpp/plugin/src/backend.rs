//! One llama.cpp context's backend. It computes a *split*: a run of nodes that we have claimed.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use understage::{Dtype, Engine, Error, ErrorKind, Rows};

use crate::chain::Chain;
use crate::host::{
    ABORTED, AbortCallback, Address, FAILED, Handle, Node, Object, Program, SUCCESS, Tensor, ggml, layout,
    word,
};
use crate::models::{self, Role, Served};
use crate::prefer::{self, Mark, Phase};
use crate::workspace::{Aborted, Workspace};
use crate::{engines, guard, guard_and_report, messages, report};

pub const NAME: &CStr = c"Understage";
static GUID: [u8; 16] = *b"understage.ggml\0";
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// ggml's struct, and ours behind it.
#[repr(C)]
struct Backend {
    _object: Object,
    workspace: Workspace,
    phase: Phase,
}

impl Backend {
    /// # Safety
    ///
    /// The nodes are a split that ggml wants computed now.
    unsafe fn compute(&mut self, split: &[Node<'_>]) -> Result<()> {
        let mut rest = split;
        while let Some(&node) = rest.first() {
            let mut length = 1;
            match models::served_by(node).filter(|_| node.is_to_be_computed()) {
                Some(served) => {
                    // SAFETY: the earlier nodes have been computed.
                    let outcome = unsafe { self.compute_served(rest, served) };
                    let cause = outcome.as_ref().err().and_then(|error| error.downcast_ref::<Error>());
                    // The next computation opens a new engine in place of one that has stopped.
                    if cause.is_some_and(|cause| cause.kind() == ErrorKind::Stopped) {
                        engines::close(served.model);
                    }
                    length = outcome?;
                }
                // SAFETY: as above.
                None if node.is_to_be_computed() => unsafe { self.workspace.cpu.run(&Program::of(node)) }?,
                None => {}
            }
            if let Some(mark) = Mark::on(node) {
                // SAFETY: the node has just had its turn.
                unsafe { prefer::apply(node, mark, &mut self.phase) }?;
            }
            rest = &rest[length..];
        }
        Ok(())
    }

    /// Computes the first of the nodes, with any that belong to it, and returns how many those are.
    ///
    /// # Safety
    ///
    /// The nodes before them have been computed.
    unsafe fn compute_served(&mut self, nodes: &[Node<'_>], served: Served) -> Result<usize> {
        let model = engines::of(served.model)?;
        match served.role {
            // SAFETY: the caller's promise.
            Role::Table(table) => unsafe { self.get_rows(nodes[0], &model.engine, table) }.map(|()| 1),
            Role::Experts { layer, .. } => {
                let chain = Chain::at_start_of(nodes, served.model, layer)?;
                // SAFETY: the caller's promise.
                unsafe { crate::layer::compute(&chain, &mut self.workspace, &model) }?;
                Ok(chain.length())
            }
        }
    }

    /// Fetches the rows as they are stored, and has ggml look them up in that small table instead of the large one.
    ///
    /// # Safety
    ///
    /// The node's sources have been computed.
    unsafe fn get_rows(&mut self, node: Node<'_>, engine: &Engine, table: usize) -> Result<()> {
        self.workspace.check_abort()?;
        let (whole, ids) = node.source(0).zip(node.source(1)).context("a look-up has no ids")?;
        // SAFETY: the caller's promise.
        let ids = unsafe { ids.read_ids() };
        // A negative id becomes one that is too large, which the engine refuses.
        let row_ids: Vec<u64> = ids.iter().map(|&id| id as u64).collect();
        let mut rows = vec![0; ids.len() * whole.strides[1]];
        engine.rows(&Rows::new(table, &row_ids, Dtype::Raw), &mut rows)?;

        let positions: Vec<i32> = (0..).take(ids.len()).collect();
        let mut small = whole.at(Address::of(rows.as_ptr()));
        small.shape[1] = ids.len() as i64;
        let mut program = Program::default();
        let positions = Tensor::ids([ids.len(), 1], Address::of(positions.as_ptr()));
        program.add(&node, node.at(node.address()), [small, positions]);
        // SAFETY: a table has two dimensions, so its ids have one. Only the table and the ids' values have changed.
        unsafe { self.workspace.cpu.run(&program) }
    }
}

pub extern "C" fn name(_: Handle) -> *const c_char {
    NAME.as_ptr()
}

/// How many contexts have our backend.
pub fn count() -> usize {
    COUNT.load(Ordering::Relaxed)
}

/// # Safety
///
/// The handle came from [`new`], and llama.cpp uses it on one thread at a time.
unsafe fn state<'a>(backend: Handle) -> &'a mut Backend {
    // SAFETY: the caller's promise.
    unsafe { &mut *backend.cast() }
}

pub extern "C" fn new(device: Handle, _parameters: *const c_void) -> Handle {
    let backend = guard(|| {
        let at = &layout().backend;
        let _object = Object::new(&[
            (at.guid, GUID.as_ptr() as usize),
            (at.name, word!(name)),
            (at.free, word!(free)),
            (at.compute, word!(compute)),
            (at.device, device as usize),
        ]);
        let backend = Box::new(Backend { _object, workspace: Workspace::new()?, phase: Phase::default() });
        COUNT.fetch_add(1, Ordering::Relaxed);
        Ok(Box::into_raw(backend).cast())
    });
    backend.inspect_err(report::refuse).unwrap_or(null_mut())
}

unsafe extern "C" fn free(backend: Handle) {
    COUNT.fetch_sub(1, Ordering::Relaxed);
    // SAFETY: `new` made the box, and ggml frees a backend once.
    drop(unsafe { Box::from_raw(backend.cast::<Backend>()) });
}

pub unsafe extern "C" fn set_threads(backend: Handle, threads: c_int) {
    // SAFETY: llama.cpp passes our backend.
    unsafe { state(backend) }.workspace.cpu.set_threads(threads);
}

pub unsafe extern "C" fn set_abort_callback(
    backend: Handle,
    callback: Option<AbortCallback>,
    data: *mut c_void,
) {
    // SAFETY: llama.cpp passes our backend.
    unsafe { state(backend) }.workspace.abort = callback.map(|callback| (callback, data));
}

unsafe extern "C" fn compute(backend: Handle, graph: Handle) -> c_int {
    let call = ggml();
    // SAFETY: ggml passes our backend, and a split whose nodes are valid during the call.
    let outcome = guard(|| unsafe {
        let nodes = (0..(call.graph_n_nodes)(graph)).map(|index| Node::new((call.graph_node)(graph, index)));
        state(backend).compute(&nodes.collect::<Vec<_>>())
    });
    guard_and_report(report::save_now_and_then);
    match outcome {
        Ok(()) => SUCCESS,
        Err(error) if error.is::<Aborted>() => ABORTED,
        Err(error) => {
            messages::error(&error);
            FAILED
        }
    }
}
