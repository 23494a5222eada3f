//! What ggml sees of the plug-in: a registry with one device, and that device's buffers.
//!
//! It is on ggml's list only while a model is served or may be, so that no other load or context is changed.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{Mutex, OnceLock};

use anyhow::Result;

use crate::backend::{self, NAME, name};
use crate::host::buffers::{self, relabel};
use crate::host::devices::{self, ACCELERATOR, Answers, Properties};
use crate::host::{Cpu, FAILED, Handle, Node, Object, SUCCESS, Tensor, ggml, layout, word};
use crate::{claims, engines, guard, guard_and_report, loading, lock, messages, models, report};

const DESCRIPTION: &CStr = c"experts and tables from SSD";

/// The addresses of structs that live as long as the process.
struct Objects {
    registry: usize,
    device: usize,
    buffer_type: usize,
}

fn objects() -> &'static Objects {
    static OBJECTS: OnceLock<Objects> = OnceLock::new();
    OBJECTS.get_or_init(|| {
        let keep = |entries: &[(usize, usize)]| Box::into_raw(Box::new(Object::new(entries))) as usize;
        let at = &layout().registry;
        // The first word holds an int, and these are little-endian machines.
        let registry = keep(&[
            (0, layout().api_version),
            (at.name, word!(name)),
            (at.device_count, word!(device_count)),
            (at.device_at, word!(device_at)),
            (at.find_function, word!(find_function)),
        ]);
        let at = &layout().device;
        let device = keep(&[
            (at.name, word!(name)),
            (at.description, word!(description)),
            (at.memory, word!(memory)),
            (at.kind, word!(kind)),
            (at.properties, word!(properties)),
            (at.new_backend, word!(backend::new)),
            (at.buffer_type, word!(buffer_type)),
            (at.wrap_memory, word!(wrap_mapping)),
            (at.supports_op, word!(supports_op)),
            (at.supports_buffer_type, word!(supports_buffer_type)),
            (at.registry, registry),
        ]);
        let at = &layout().buffer_type;
        let buffer_type = keep(&[
            (at.name, word!(name)),
            (at.allocate, word!(allocate)),
            (at.alignment, word!(alignment)),
            (at.is_host, word!(is_host)),
            (at.device, device),
        ]);
        Objects { registry, device, buffer_type }
    })
}

pub fn handle() -> Handle {
    objects().device as Handle
}

/// While the device is on ggml's list, how many loads it has been offered to.
static LOADS: Mutex<Option<usize>> = Mutex::new(None);

/// Puts the device on ggml's list, at least until [`end_offer`]. ggml's layouts must be known.
pub fn offer() -> Result<()> {
    let answers = Answers {
        allows: |rival, node| guard(|| Ok(claims::leaves(rival, node))).unwrap_or(true),
        forbids_reading: || guard(|| Ok(loading::note_mapping())).unwrap_or(false),
    };
    let mut loads = lock(&LOADS);
    devices::intercept(handle(), answers)?;
    if loads.is_none() {
        buffers::set_lazy(true);
        // SAFETY: the registry is laid out as ggml's are, and is never freed.
        unsafe { (ggml().backend_register)(objects().registry as Handle) };
    }
    *loads.get_or_insert(0) += 1;
    Ok(())
}

pub fn end_offer() {
    lock(&LOADS).iter_mut().for_each(|loads| *loads -= 1);
    withdraw_if_unused();
}

pub fn withdraw_if_unused() {
    if lock(&LOADS).take_if(|loads| *loads == 0 && !models::is_any_loaded()).is_some() {
        buffers::set_lazy(false);
        // SAFETY: the registry is on the list. It stays valid for whatever still points to it.
        unsafe { (ggml().backend_unload)(objects().registry as Handle) };
    }
}

extern "C" fn description(_: Handle) -> *const c_char {
    DESCRIPTION.as_ptr()
}

extern "C" fn device_count(_: Handle) -> usize {
    1
}

extern "C" fn device_at(_: Handle, _: usize) -> Handle {
    handle()
}

extern "C" fn kind(_: Handle) -> c_int {
    loading::note_question_of_kind();
    ACCELERATOR
}

/// Zeros say that the device has no memory of its own.
extern "C" fn memory(_: Handle, free: &mut usize, total: &mut usize) {
    *free = 0;
    *total = 0;
}

fn is_handing_back() -> bool {
    guard(|| Ok(loading::is_serving())).is_ok_and(|is_serving| is_serving == Some(false))
}

/// With no capabilities, the loader has us allocate. For weights that go back to it, we are like the CPU.
unsafe extern "C" fn properties(_: Handle, out: *mut Properties) {
    if let Some(cpu) = Cpu::device().ok().filter(|_| is_handing_back()) {
        // SAFETY: ggml passes room for a device's properties.
        return unsafe { (ggml().backend_dev_get_props)(cpu, out.cast()) };
    }
    // SAFETY: those start with these fields.
    let out = unsafe { &mut *out };
    (out.name, out.description, out.free_bytes, out.total_bytes) =
        (NAME.as_ptr(), DESCRIPTION.as_ptr(), 0, 0);
    out.kind = ACCELERATOR;
}

unsafe extern "C" fn find_function(_: Handle, name: *const c_char) -> usize {
    // SAFETY: ggml passes a C string.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"ggml_backend_set_n_threads" => word!(backend::set_threads),
        b"ggml_backend_set_abort_callback" => word!(backend::set_abort_callback),
        _ => 0,
    }
}

unsafe extern "C" fn supports_op(_: Handle, node: *const Tensor) -> bool {
    // SAFETY: ggml passes a node that is valid during the call.
    let node = unsafe { Node::new(node) };
    guard(|| Ok(claims::claims(node))).unwrap_or(false)
}

unsafe extern "C" fn supports_buffer_type(_: Handle, buffer_type: Handle) -> bool {
    // SAFETY: the buffer type is ggml's.
    unsafe { (ggml().backend_buft_is_host)(buffer_type) }
}

fn cpu_buffer_type() -> Handle {
    // SAFETY: this takes no pointer.
    unsafe { (ggml().backend_cpu_buffer_type)() }
}

extern "C" fn buffer_type(_: Handle) -> Handle {
    if loading::may_be_taken_for_gpu() { cpu_buffer_type() } else { objects().buffer_type as Handle }
}

extern "C" fn is_host(_: Handle) -> bool {
    true
}

extern "C" fn alignment(_: Handle) -> usize {
    // SAFETY: the buffer type is ggml's.
    unsafe { (ggml().backend_buft_get_alignment)(cpu_buffer_type()) }
}

/// In a load, for the weights that we took. Otherwise, for the results of our nodes and for a LoRA's weights.
extern "C" fn allocate(own_type: Handle, bytes: usize) -> Handle {
    let call = ggml();
    let for_served_weights = |start| {
        // SAFETY: the buffer is new. The CPU's has nothing at those two positions, because it does not own its memory.
        unsafe {
            let buffer = relabel(
                (call.backend_cpu_buffer_from_ptr)(with_exposed_provenance_mut(start), bytes),
                own_type,
            )?;
            Object::replace(buffer, layout().buffer.free, word!(free_weights));
            Object::replace(buffer, layout().buffer.init_tensor, word!(add_weight));
            Ok(buffer)
        }
    };
    loading::note_real_buffer();
    // SAFETY: the buffer types are ggml's, and the buffer is new.
    let buffer = guard(|| unsafe {
        match loading::is_serving() {
            Some(true) => loading::add_buffer(bytes, for_served_weights),
            Some(false) => Ok((call.backend_buft_alloc_buffer)(devices::usual_host_buffer_type(), bytes)),
            None => relabel((call.backend_buft_alloc_buffer)(cpu_buffer_type(), bytes), own_type),
        }
    });
    buffer.inspect_err(messages::error).map_err(loading::fail).unwrap_or(null_mut())
}

/// For weights that go back to llama.cpp.
extern "C" fn wrap_mapping(_: Handle, start: *mut c_void, bytes: usize, _largest_tensor: usize) -> Handle {
    // SAFETY: the loader passes a part of its mapping.
    unsafe { (ggml().backend_cpu_buffer_from_ptr)(start, bytes) }
}

unsafe extern "C" fn add_weight(_: Handle, weight: *mut Tensor) -> c_int {
    // SAFETY: ggml passes a tensor that it has just placed in the buffer.
    guard(|| unsafe { loading::add_weight(weight) }).map_err(loading::fail).map_or(FAILED, |()| SUCCESS)
}

extern "C" fn free_weights(buffer: Handle) {
    guard_and_report(|| {
        if models::remove_model_of(buffer as usize).is_some_and(engines::close) {
            report::summarise();
        }
    });
}
