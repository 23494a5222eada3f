//! The ggml that loaded the plug-in: its functions, its tensors, and its CPU backend.

mod cpu;
mod tensor;
pub mod versions;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use anyhow::{Result, ensure};
pub use cpu::{AbortCallback, Cpu, Program};
pub use tensor::{Node, Op, Tensor};
use understage::unstable::sys::process::symbol;
use versions::Layout;

/// A pointer to one of ggml's objects.
pub type Handle = *mut c_void;

/// Values of `ggml_status`.
pub const SUCCESS: c_int = 0;
pub const FAILED: c_int = -1;
pub const ABORTED: c_int = 1;

/// Values of `ggml_backend_dev_type`.
pub const CPU_DEVICE: c_int = 0;
pub const ACCELERATOR_DEVICE: c_int = 3;

/// A value of `ggml_backend_buffer_usage`.
const WEIGHTS_USAGE: c_int = 1;

#[repr(C)]
pub struct ContextOptions {
    bytes: usize,
    memory: *mut c_void,
    leaves_data_out: bool,
}

/// Declares [`Functions`]. Each is found under its name with `ggml_` before it.
macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            fn find() -> Result<Self> {
                Ok(Self {$(
                    // SAFETY: the function has this signature in every tested version.
                    $name: unsafe { function(concat!("ggml_", stringify!($name), "\0"))? },
                )*})
            }
        }
    };
}

functions! {
    op_name(c_int) -> *const c_char;
    init(ContextOptions) -> Handle;
    free(Handle);
    graph_overhead_custom(usize, bool) -> usize;
    new_graph_custom(Handle, usize, bool) -> Handle;
    graph_add_node(Handle, *mut Tensor);
    graph_n_nodes(Handle) -> c_int;
    graph_node(Handle, c_int) -> *mut Tensor;
    backend_dev_by_type(c_int) -> Handle;
    backend_dev_backend_reg(Handle) -> Handle;
    backend_dev_init(Handle, *const c_char) -> Handle;
    backend_reg_get_proc_address(Handle, *const c_char) -> *mut c_void;
    backend_graph_compute(Handle, Handle) -> c_int;
    backend_free(Handle);
    backend_cpu_buffer_type() -> Handle;
    backend_cpu_buffer_from_ptr(*mut c_void, usize) -> Handle;
    backend_buft_alloc_buffer(Handle, usize) -> Handle;
    backend_buft_get_alignment(Handle) -> usize;
    backend_buft_is_host(Handle) -> bool;
    backend_buffer_get_type(Handle) -> Handle;
    backend_buffer_get_size(Handle) -> usize;
    backend_buffer_get_usage(Handle) -> c_int;
    backend_buffer_is_host(Handle) -> bool;
    nbytes(*const Tensor) -> usize;
}

pub struct Ggml {
    pub call: Functions,
    pub layout: &'static Layout,
}

static GGML: OnceLock<Ggml> = OnceLock::new();
/// The handle from `dlopen` through which ggml's functions are found, or null for the whole process.
pub static LIBRARY: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

/// Finds ggml in this process, and refuses a version that has not been tested.
pub fn find() -> Result<()> {
    // SAFETY: this function has the same signature in every version that has it, and gives a static string.
    let version = unsafe {
        let version: unsafe extern "C" fn() -> *const c_char = function("ggml_version\0")?;
        CStr::from_ptr(version())
    };
    let layout = Layout::of(&version.to_string_lossy())?;
    let call = Functions::find()?;
    GGML.get_or_init(|| Ggml { call, layout });
    Ok(())
}

/// ggml calls the plug-in only after [`find`] has succeeded.
pub fn ggml() -> &'static Ggml {
    GGML.get().expect("ggml has been found")
}

/// # Safety
///
/// `F` is a pointer to a function with the symbol's signature.
unsafe fn function<F>(name: &str) -> Result<F> {
    let name = CStr::from_bytes_with_nul(name.as_bytes())?;
    // SAFETY: the handle is open, and the name is a C string.
    let address = unsafe { symbol(LIBRARY.load(Ordering::Acquire), name) };
    ensure!(
        !address.is_null(),
        "this program does not export {name:?}; the plug-in needs a llama.cpp that was built with shared libraries"
    );
    // SAFETY: the caller's promise.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}
