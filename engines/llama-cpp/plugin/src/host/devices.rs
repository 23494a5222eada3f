//! ggml's list of devices, and the two questions to the others on it that we answer in their place.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Mutex, OnceLock};

use anyhow::Result;

use super::cpu::{CPU, follow_thread_pool};
use super::{Cpu, Handle, Node, Object, Tensor, ggml, layout, word};
use crate::lock;

/// Values of `ggml_backend_dev_type`.
pub(super) const GPU: c_int = 1;
pub(super) const INTEGRATED_GPU: c_int = 2;
pub const ACCELERATOR: c_int = 3;

/// The first fields of `ggml_backend_dev_props`. ggml has zeroed the capabilities that follow.
#[repr(C)]
pub struct Properties {
    pub name: *const c_char,
    pub description: *const c_char,
    pub free_bytes: usize,
    pub total_bytes: usize,
    pub kind: c_int,
}

/// Each registered device, and its type.
fn all() -> impl Iterator<Item = (Handle, c_int)> {
    // SAFETY: the indices and the devices are ggml's.
    unsafe { 0..(ggml().backend_dev_count)() }.map(|index| unsafe {
        let device = (ggml().backend_dev_get)(index);
        (device, (ggml().backend_dev_type)(device))
    })
}

fn gpus() -> impl Iterator<Item = (Handle, c_int)> {
    all().filter(|&(_, kind)| kind == GPU || kind == INTEGRATED_GPU)
}

/// llama.cpp uses an integrated GPU only if there is no other.
pub(super) fn usual_gpus() -> Vec<Handle> {
    let wanted = if gpus().any(|(_, kind)| kind == GPU) { GPU } else { INTEGRATED_GPU };
    gpus().filter(|&(_, kind)| kind == wanted).map(|(device, _)| device).collect()
}

/// # Safety
///
/// The device is ggml's.
pub(super) unsafe fn free_bytes(device: Handle) -> u64 {
    let (mut free, mut total) = (0, 0);
    // SAFETY: the caller's promise.
    unsafe { (ggml().backend_dev_memory)(device, &raw mut free, &raw mut total) };
    free as u64
}

/// The free memory of each GPU, and whether that is its own and not the host's.
pub fn free_gpu_memory() -> Vec<(u64, bool)> {
    // SAFETY: the devices are ggml's.
    let memory = |device| unsafe { (free_bytes(device), (ggml().backend_dev_type)(device) == GPU) };
    usual_gpus().into_iter().map(memory).collect()
}

/// Where llama.cpp alone would read weights that stay on the host, if it does not map them.
pub fn usual_host_buffer_type() -> Handle {
    // SAFETY: the devices are ggml's.
    unsafe {
        let pinned = gpus()
            .map(|(device, _)| (ggml().backend_dev_host_buffer_type)(device))
            .find(|found| !found.is_null());
        pinned.unwrap_or_else(|| (ggml().backend_cpu_buffer_type)())
    }
}

pub(super) fn can_wrap_memory(device: Handle) -> bool {
    // SAFETY: the device is ggml's, and has a word there.
    unsafe { device.cast::<usize>().add(layout().device.wrap_memory).read() != 0 }
}

thread_local! {
    /// The first GPU that ggml has asked about a node on this thread, since this was last taken.
    pub(super) static FIRST_ASKED: Cell<Option<Handle>> = const { Cell::new(None) };
}

/// The kind of device that has said that it can compute a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rival {
    Gpu,
    IntegratedGpu,
    /// Such as ZenDNN, which computes on any host memory.
    Accelerator,
}

/// Our answers.
pub struct Answers {
    /// Whether another device may have a node, or a weight that the loader offers it.
    pub allows: fn(Rival, Node<'_>) -> bool,
    /// Whether the loader must not read the file that it is about to map.
    pub forbids_reading: fn() -> bool,
}

type SupportsOp = unsafe extern "C" fn(Handle, *const Tensor) -> bool;
type FindFunction = unsafe extern "C" fn(Handle, *const c_char) -> *mut c_void;

/// With the CPU registry's own function.
static ANSWERS: OnceLock<(Answers, FindFunction)> = OnceLock::new();
/// Each other device, with its own function.
static RIVALS: Mutex<Vec<(usize, Rival, SupportsOp)>> = Mutex::new(Vec::new());

/// Gives these answers from now on, for every device that is registered, except the CPU and `own`.
pub fn intercept(own: Handle, answers: Answers) -> Result<()> {
    let registry = Cpu::registry()?;
    ANSWERS.get_or_init(|| {
        // SAFETY: the entry has that signature, and so has ours.
        let original =
            unsafe { Object::replace(registry, layout().registry.find_function, word!(find_cpu_function)) };
        // SAFETY: as above.
        (answers, unsafe { std::mem::transmute::<usize, FindFunction>(original) })
    });
    let mut rivals = lock(&RIVALS);
    for (device, kind) in all().filter(|&(device, kind)| device != own && kind != CPU) {
        // SAFETY: the entry has that signature, and so has ours.
        let original = unsafe { Object::replace(device, layout().device.supports_op, word!(supports_op)) };
        if original != word!(supports_op) {
            let rival = match kind {
                GPU => Rival::Gpu,
                INTEGRATED_GPU => Rival::IntegratedGpu,
                _ => Rival::Accelerator,
            };
            // SAFETY: as above.
            rivals.push((device as usize, rival, unsafe {
                std::mem::transmute::<usize, SupportsOp>(original)
            }));
        }
    }
    Ok(())
}

unsafe extern "C" fn supports_op(device: Handle, node: *const Tensor) -> bool {
    let found = lock(&RIVALS).iter().rfind(|(known, ..)| *known == device as usize).copied();
    let Some((_, rival, original)) = found else { return false };
    FIRST_ASKED.set(FIRST_ASKED.get().or((rival != Rival::Accelerator).then_some(device)));
    // SAFETY: these are that function's own arguments, and the node is valid during the call.
    unsafe { original(device, node) && (ANSWERS.wait().0.allows)(rival, Node::new(node)) }
}

/// llama.cpp reads the whole of each file that it maps, unless the CPU backend says that it runs in NUMA mode. That
/// question has no other use, and is the only way to stop those reads from outside.
unsafe extern "C" fn find_cpu_function(registry: Handle, name: *const c_char) -> *mut c_void {
    extern "C" fn yes() -> bool {
        true
    }
    let (answers, original) = ANSWERS.wait();
    // SAFETY: ggml passes a C string, and these are that function's own arguments.
    let (name, found) = unsafe { (CStr::from_ptr(name), original(registry, name)) };
    match name.to_bytes() {
        b"ggml_backend_cpu_is_numa" if (answers.forbids_reading)() => yes as *mut c_void,
        // SAFETY: that is the function of that name.
        b"ggml_backend_cpu_set_threadpool" if !found.is_null() => unsafe { follow_thread_pool(found) },
        _ => found,
    }
}
