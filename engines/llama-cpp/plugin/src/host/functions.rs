//! ggml's public functions, whose signatures have not changed since version 2 of its interface for backends.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use anyhow::Result;

use super::symbols::function;
use super::{Handle, Tensor};

#[repr(C)]
pub struct ContextOptions {
    bytes: usize,
    memory: *mut c_void,
    leaves_data_out: bool,
}

impl ContextOptions {
    /// For descriptions of tensors and graphs, without their data.
    pub fn new(bytes: usize) -> Self {
        Self { bytes, memory: std::ptr::null_mut(), leaves_data_out: true }
    }
}

/// It is given a node, the thread's index, the number of threads, and the node's own pointer.
type CustomFunction = unsafe extern "C" fn(*const Tensor, c_int, c_int, *mut c_void);

/// Declares [`Functions`]. Each is found under its name with `ggml_` before it.
macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            fn find() -> Result<Self> {
                Ok(Self {$(
                    // SAFETY: the self-test calls each with this signature before anything depends on it.
                    $name: unsafe { function(concat!("ggml_", stringify!($name)))? },
                )*})
            }
        }
    };
}

functions! {
    init(ContextOptions) -> Handle;
    free(Handle);
    tensor_overhead() -> usize;
    nbytes(*const Tensor) -> usize;
    row_size(c_int, i64) -> usize;
    quantize_chunk(c_int, *const f32, *mut u8, i64, i64, i64, *const f32) -> usize;
    op_name(c_int) -> *const c_char;
    new_tensor_3d(Handle, c_int, i64, i64, i64) -> *mut Tensor;
    view_1d(Handle, *mut Tensor, i64, usize) -> *mut Tensor;
    reshape_3d(Handle, *mut Tensor, i64, i64, i64) -> *mut Tensor;
    set_name(*mut Tensor, *const c_char) -> *mut Tensor;
    set_input(*mut Tensor);
    get_rows(Handle, *mut Tensor, *mut Tensor) -> *mut Tensor;
    add(Handle, *mut Tensor, *mut Tensor) -> *mut Tensor;
    cont(Handle, *mut Tensor) -> *mut Tensor;
    custom_4d(Handle, c_int, i64, i64, i64, i64, *mut *mut Tensor, c_int, CustomFunction, c_int, *mut c_void) -> *mut Tensor;
    mul_mat(Handle, *mut Tensor, *mut Tensor) -> *mut Tensor;
    mul(Handle, *mut Tensor, *mut Tensor) -> *mut Tensor;
    mul_mat_id(Handle, *mut Tensor, *mut Tensor, *mut Tensor) -> *mut Tensor;
    scale(Handle, *mut Tensor, f32) -> *mut Tensor;
    silu(Handle, *mut Tensor) -> *mut Tensor;

    graph_overhead_custom(usize, bool) -> usize;
    new_graph_custom(Handle, usize, bool) -> Handle;
    build_forward_expand(Handle, *mut Tensor);
    graph_add_node(Handle, *mut Tensor);
    graph_n_nodes(Handle) -> c_int;
    graph_node(Handle, c_int) -> *mut Tensor;

    backend_register(Handle);
    backend_unload(Handle);
    backend_reg_name(Handle) -> *const c_char;
    backend_reg_dev_count(Handle) -> usize;
    backend_reg_dev_get(Handle, usize) -> Handle;
    backend_reg_get_proc_address(Handle, *const c_char) -> *mut c_void;

    backend_dev_count() -> usize;
    backend_dev_get(usize) -> Handle;
    backend_dev_by_type(c_int) -> Handle;
    backend_dev_name(Handle) -> *const c_char;
    backend_dev_description(Handle) -> *const c_char;
    backend_dev_memory(Handle, *mut usize, *mut usize);
    backend_dev_type(Handle) -> c_int;
    backend_dev_get_props(Handle, *mut c_void);
    backend_dev_backend_reg(Handle) -> Handle;
    backend_dev_init(Handle, *const c_char) -> Handle;
    backend_dev_buffer_type(Handle) -> Handle;
    backend_dev_host_buffer_type(Handle) -> Handle;
    backend_dev_buffer_from_host_ptr(Handle, *mut c_void, usize, usize) -> Handle;
    backend_dev_supports_op(Handle, *const Tensor) -> bool;
    backend_dev_supports_buft(Handle, Handle) -> bool;

    backend_cpu_buffer_type() -> Handle;
    backend_buft_name(Handle) -> *const c_char;
    backend_buft_alloc_buffer(Handle, usize) -> Handle;
    backend_buft_get_alignment(Handle) -> usize;
    backend_buft_is_host(Handle) -> bool;
    backend_buft_get_device(Handle) -> Handle;

    backend_cpu_buffer_from_ptr(*mut c_void, usize) -> Handle;
    backend_alloc_ctx_tensors_from_buft(Handle, Handle) -> Handle;
    backend_buffer_free(Handle);
    backend_buffer_init_tensor(Handle, *mut Tensor) -> c_int;
    backend_buffer_clear(Handle, u8);
    backend_buffer_reset(Handle);
    backend_buffer_get_type(Handle) -> Handle;
    backend_buffer_get_base(Handle) -> *mut u8;
    backend_buffer_get_size(Handle) -> usize;
    backend_buffer_get_usage(Handle) -> c_int;
    backend_buffer_set_usage(Handle, c_int);
    backend_buffer_is_host(Handle) -> bool;
    backend_tensor_set(*mut Tensor, *const u8, usize, usize);
    backend_tensor_get(*const Tensor, *mut u8, usize, usize);

    backend_guid(Handle) -> *const u8;
    backend_name(Handle) -> *const c_char;
    backend_free(Handle);
    backend_get_device(Handle) -> Handle;
    backend_graph_compute(Handle, Handle) -> c_int;
    backend_graph_compute_async(Handle, Handle) -> c_int;
    backend_synchronize(Handle);

    backend_sched_new(*const Handle, *const Handle, c_int, usize, bool, bool) -> Handle;
    backend_sched_alloc_graph(Handle, Handle) -> bool;
    backend_sched_graph_compute(Handle, Handle) -> c_int;
}

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// Finds ggml's functions in this process. It calls none of them.
pub fn find() -> Result<()> {
    if FUNCTIONS.get().is_none() {
        let functions = Functions::find()?;
        FUNCTIONS.get_or_init(|| functions);
    }
    Ok(())
}

/// Only after [`find`] has succeeded.
pub fn ggml() -> &'static Functions {
    FUNCTIONS.get().expect("ggml has been found")
}
