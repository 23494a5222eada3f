//! What ggml sees of the plug-in: a registry with one device, and that device's buffers.
//!
//! Each of ggml's structs is built as a row of pointer-sized words, because their layouts depend on its version.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, OnceLock};

use anyhow::{Result, ensure};

use crate::ggml::{self, ACCELERATOR_DEVICE, Cpu, Handle, Node, SUCCESS, Tensor, ggml};
use crate::names::{NAME, name, word};
use crate::{backend, claims, guard, loading, lock, messages, models, report};

const DESCRIPTION: &CStr = c"experts and tables from SSD";

/// Positions in a buffer's table.
const FREE_BUFFER: usize = 0;
const INIT_TENSOR: usize = 2;
/// The position of `get_proc_address` in a registry.
const FIND_FUNCTION: usize = 4;

type FindFunction = unsafe extern "C" fn(Handle, *const c_char) -> *mut c_void;

/// The addresses of structs that live as long as the process.
struct Objects {
    registry: usize,
    device: usize,
    buffer_type: usize,
    /// The CPU registry's own `get_proc_address`.
    find_cpu_function: FindFunction,
}

static OBJECTS: OnceLock<Objects> = OnceLock::new();

fn objects() -> &'static Objects {
    OBJECTS.get().expect("the registry has been made")
}

/// It is the same at every call, so ggml registers it once.
pub fn registry() -> Result<Handle> {
    static MAKING: Mutex<()> = Mutex::new(());
    let _making = lock(&MAKING);
    if OBJECTS.get().is_none() {
        ggml::find()?;
        let cpu_registry = Cpu::registry()?.cast::<usize>();
        // SAFETY: a registry has that function at that position, and is not constant.
        unsafe {
            let entry = cpu_registry.add(FIND_FUNCTION).cast::<FindFunction>();
            OBJECTS.get_or_init(|| make_objects(entry.read()));
            entry.write(find_cpu_function);
        }
    }
    Ok(objects().registry as Handle)
}

fn make_objects(find_cpu_function: FindFunction) -> Objects {
    let layout = ggml().layout;
    // The first word holds an int, and these are little-endian machines.
    let registry = Box::leak(Box::new([
        layout.api_version as usize,
        word!(name),
        word!(device_count),
        word!(device_at),
        word!(find_function),
        0, // the context
    ]));
    let device = Box::leak(Box::new([
        word!(name),
        word!(description),
        word!(memory),
        word!(device_type),
        word!(properties),
        word!(backend::new),
        word!(buffer_type),
        0, // get_host_buffer_type
        word!(wrap_mapping),
        word!(supports_op),
        word!(supports_buffer_type),
        0, // offload_op
        0, // event_new
        0, // event_free
        0, // event_synchronize
        registry.as_ptr() as usize,
        0, // the context
    ]));
    // The table is followed by the device and a context.
    let buffer_type = vec![0; layout.buffer_type_functions + 2].leak();
    buffer_type[0] = word!(name);
    buffer_type[1] = word!(allocate);
    buffer_type[layout.get_alignment] = word!(alignment);
    buffer_type[layout.is_host] = word!(is_host);
    buffer_type[layout.buffer_type_functions] = device.as_ptr() as usize;
    Objects {
        registry: registry.as_ptr() as usize,
        device: device.as_ptr() as usize,
        buffer_type: buffer_type.as_ptr() as usize,
        find_cpu_function,
    }
}

extern "C" fn description(_: Handle) -> *const c_char {
    DESCRIPTION.as_ptr()
}

extern "C" fn device_count(_: Handle) -> usize {
    1
}

extern "C" fn device_at(_: Handle, _: usize) -> Handle {
    objects().device as Handle
}

extern "C" fn device_type(_: Handle) -> c_int {
    ACCELERATOR_DEVICE
}

/// Zeros say that the device has no memory of its own.
extern "C" fn memory(_: Handle, free: &mut usize, total: &mut usize) {
    *free = 0;
    *total = 0;
}

#[repr(C)]
struct Properties {
    name: *const c_char,
    description: *const c_char,
    free_bytes: usize,
    total_bytes: usize,
    device_type: c_int,
    id: *const c_char,
    is_asynchronous: bool,
    has_host_buffer: bool,
    wraps_host_memory: bool,
    has_events: bool,
    /// In versions without this field, it is padding.
    supports_mmap: bool,
}

unsafe extern "C" fn properties(_: Handle, out: *mut Properties) {
    let properties = Properties {
        name: NAME.as_ptr(),
        description: DESCRIPTION.as_ptr(),
        free_bytes: 0,
        total_bytes: 0,
        device_type: ACCELERATOR_DEVICE,
        id: null(),
        is_asynchronous: false,
        has_host_buffer: false,
        wraps_host_memory: true,
        has_events: false,
        supports_mmap: ggml().layout.has_mmap_capability,
    };
    // SAFETY: ggml passes room for that struct.
    unsafe { out.write(properties) };
}

unsafe extern "C" fn find_function(_: Handle, name: *const c_char) -> usize {
    // SAFETY: ggml passes a C string.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"ggml_backend_set_n_threads" => word!(backend::set_threads),
        b"ggml_backend_set_abort_callback" => word!(backend::set_abort_callback),
        _ => 0,
    }
}

/// llama.cpp reads the whole of each file that it maps, unless the CPU backend says that it runs in NUMA mode. That
/// question has no other use, and is the only way to stop those reads from outside. So we answer it.
unsafe extern "C" fn find_cpu_function(registry: Handle, name: *const c_char) -> *mut c_void {
    extern "C" fn yes() -> bool {
        true
    }
    // SAFETY: ggml passes a C string.
    let is_the_question = unsafe { CStr::from_ptr(name) } == c"ggml_backend_cpu_is_numa";
    if is_the_question && guard(|| Ok(loading::is_mapping_served_model())).unwrap_or(false) {
        return yes as *mut c_void;
    }
    // SAFETY: these are that function's own arguments.
    unsafe { (objects().find_cpu_function)(registry, name) }
}

unsafe extern "C" fn supports_op(_: Handle, node: *const Tensor) -> bool {
    // SAFETY: ggml passes a node that is valid during the call.
    let node = unsafe { Node::new(node) };
    guard(|| Ok(claims::claims(node))).unwrap_or(false)
}

unsafe extern "C" fn supports_buffer_type(_: Handle, buffer_type: Handle) -> bool {
    // SAFETY: the buffer type is ggml's.
    unsafe { (ggml().call.backend_buft_is_host)(buffer_type) }
}

extern "C" fn buffer_type(_: Handle) -> Handle {
    objects().buffer_type as Handle
}

extern "C" fn is_host(_: Handle) -> bool {
    true
}

extern "C" fn alignment(_: Handle) -> usize {
    // SAFETY: the buffer type is ggml's.
    unsafe { (ggml().call.backend_buft_get_alignment)((ggml().call.backend_cpu_buffer_type)()) }
}

/// For the results of our nodes, and for a LoRA's weights.
extern "C" fn allocate(_: Handle, bytes: usize) -> Handle {
    let call = &ggml().call;
    let buffer = guard(|| {
        loading::refuse_unmapped_weights()?;
        // SAFETY: the buffer type is ggml's, and the buffer is new.
        unsafe { relabel((call.backend_buft_alloc_buffer)((call.backend_cpu_buffer_type)(), bytes)) }
    });
    buffer.inspect_err(report::refuse).unwrap_or(null_mut())
}

/// Makes a buffer of the part of a file's mapping that holds our weights.
extern "C" fn wrap_mapping(_: Handle, start: *mut c_void, bytes: usize, _largest_tensor: usize) -> Handle {
    let buffer = guard(|| {
        // SAFETY: the buffer is new. The CPU's has nothing at those two positions, because it does not own its memory.
        let buffer = unsafe {
            let buffer = relabel((ggml().call.backend_cpu_buffer_from_ptr)(start, bytes))?;
            buffer.cast::<usize>().add(FREE_BUFFER).write(word!(free_mapping));
            buffer.cast::<usize>().add(INIT_TENSOR).write(word!(add_weight));
            buffer
        };
        loading::add_buffer(buffer as usize, start as usize)?;
        Ok(buffer)
    });
    buffer.inspect_err(report::refuse).unwrap_or(null_mut())
}

/// Gives a CPU buffer our buffer type, which follows its table.
///
/// # Safety
///
/// It is null, or a CPU buffer that nothing uses yet.
unsafe fn relabel(buffer: Handle) -> Result<Handle> {
    ensure!(!buffer.is_null(), "ggml could not allocate a buffer");
    // SAFETY: the caller's promise. The word is checked before it is replaced.
    unsafe {
        let label = buffer.cast::<Handle>().add(ggml().layout.buffer_functions);
        ensure!(
            label.read() == (ggml().call.backend_buffer_get_type)(buffer),
            "this ggml's buffers are not laid out as in the tested build of its version"
        );
        label.write(objects().buffer_type as Handle);
    }
    Ok(buffer)
}

unsafe extern "C" fn add_weight(buffer: Handle, weight: *const Tensor) -> c_int {
    // SAFETY: ggml passes a tensor that is valid during the call.
    let weight = unsafe { Node::new(weight) };
    // A weight that is not added is computed by llama.cpp, from the mapping.
    let _ = guard(|| models::add_weight(buffer as usize, weight)).inspect_err(messages::error);
    SUCCESS
}

extern "C" fn free_mapping(buffer: Handle) {
    let _ = guard(|| {
        loading::remove_buffer(buffer as usize);
        Ok(())
    });
}
