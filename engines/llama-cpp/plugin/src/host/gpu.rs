//! A GPU, through ggml's public functions for backends.

use std::ffi::CStr;
use std::fmt;
use std::ops::Range;
use std::ptr::{null, with_exposed_provenance_mut};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::devices::{FIRST_ASKED, GPU, INTEGRATED_GPU};
use super::tensor::WEIGHTS_USAGE;
use super::{Address, Handle, Node, Program, SUCCESS, Tensor, ggml};

/// The backends whose tensors are plain ranges of a buffer. Others keep more about each, and are left alone.
const BACKENDS: [&CStr; 4] = [c"CUDA", c"ROCm", c"MUSA", c"Vulkan"];

/// How many buffers have been freed.
static FREED: AtomicU64 = AtomicU64::new(0);

/// What a GPU could not do. The CPU can do it instead.
#[derive(Debug)]
pub struct GpuFailure(pub String);

impl fmt::Display for GpuFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for GpuFailure {}

/// One of ggml's devices, which last as long as the process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gpu(usize);

impl Gpu {
    /// # Safety
    ///
    /// It is null, or one of ggml's devices.
    unsafe fn new(device: Handle) -> Option<Self> {
        let gpu = Self(device.expose_provenance());
        // SAFETY: the caller's promise.
        let is_gpu =
            !device.is_null() && matches!(unsafe { (ggml().backend_dev_type)(device) }, GPU | INTEGRATED_GPU);
        (is_gpu && gpu.backend_name().is_some_and(|name| BACKENDS.contains(&name))).then_some(gpu)
    }

    /// Those that llama.cpp uses by default, or `None` if we cannot compute on one of them.
    pub fn all() -> Option<Vec<Self>> {
        // SAFETY: the devices are ggml's.
        super::devices::usual_gpus().into_iter().map(|device| unsafe { Self::new(device) }).collect()
    }

    pub fn first() -> Option<Self> {
        Self::all()?.first().copied()
    }

    /// The one that has a weight whole in its own memory.
    pub fn holding(weight: Node<'_>) -> Option<Self> {
        let (buffer, _) = weight.buffer().filter(|_| weight.is_weight() && !weight.data.is_null())?;
        // SAFETY: the buffer is valid, and so are its type and that type's device.
        unsafe {
            let buffer_type = (ggml().backend_buffer_get_type)(buffer);
            Self::new((ggml().backend_buft_get_device)(buffer_type))
                .filter(|gpu| gpu.buffer_type() == buffer_type)
        }
    }

    /// The first that ggml asks about a node while `work` loads a model or makes a context. It would send large batches there.
    pub fn first_asked<T>(work: impl FnOnce() -> T) -> (T, Option<Self>) {
        FIRST_ASKED.take();
        // SAFETY: the device is ggml's.
        (work(), FIRST_ASKED.take().and_then(|device| unsafe { Self::new(device) }))
    }

    fn handle(self) -> Handle {
        with_exposed_provenance_mut(self.0)
    }

    fn backend_name(self) -> Option<&'static CStr> {
        // SAFETY: the device is ggml's, and a registry's name is a static string.
        unsafe {
            let registry = (ggml().backend_dev_backend_reg)(self.handle());
            (!registry.is_null()).then(|| CStr::from_ptr((ggml().backend_reg_name)(registry)))
        }
    }

    fn buffer_type(self) -> Handle {
        // SAFETY: the device is ggml's.
        unsafe { (ggml().backend_dev_buffer_type)(self.handle()) }
    }

    fn alignment(self) -> usize {
        // SAFETY: the buffer type is ggml's.
        unsafe { (ggml().backend_buft_get_alignment)(self.buffer_type()) }
    }

    /// Whether its memory is the host's.
    pub fn is_integrated(self) -> bool {
        // SAFETY: the device is ggml's.
        unsafe { (ggml().backend_dev_type)(self.handle()) == INTEGRATED_GPU }
    }

    /// Mesa's software driver calls itself a GPU with memory of its own, but allocates in this process.
    pub fn is_software(self) -> bool {
        self.to_string().contains("llvmpipe")
    }

    pub fn free_bytes(self) -> u64 {
        // SAFETY: the device is ggml's.
        unsafe { super::devices::free_bytes(self.handle()) }
    }

    pub fn allocate(self, bytes: usize) -> Result<GpuMemory, GpuFailure> {
        // SAFETY: the buffer type is ggml's, and the buffer is new.
        let memory = unsafe { GpuMemory::new((ggml().backend_buft_alloc_buffer)(self.buffer_type(), bytes)) };
        memory.ok_or_else(|| GpuFailure(format!("it has no room for {}", bytesize::ByteSize(bytes as u64))))
    }

    /// Lets it use host memory in place, if it can. It returns the addresses by which it knows `ranges`.
    ///
    /// # Safety
    ///
    /// The ranges lie close together in one mapping, which outlives the result.
    pub unsafe fn borrow(self, ranges: &[Range<usize>]) -> Option<(GpuMemory, Vec<Address>)> {
        const PAGE: usize = 4096;
        // CUDA and ROCm lack the function. Vulkan has it, though its properties say otherwise.
        let is_possible = self.is_integrated()
            && self.backend_name() == Some(c"Vulkan")
            && super::devices::can_wrap_memory(self.handle())
            && ranges.iter().all(|range| range.start.is_multiple_of(self.alignment()));
        let start = ranges.iter().map(|range| range.start).min().filter(|_| is_possible)? / PAGE * PAGE;
        let bytes = ranges.iter().map(|range| range.end).max()?.next_multiple_of(PAGE) - start;
        // SAFETY: the caller's promise, and a mapping has whole pages.
        let memory = unsafe {
            let pointer = with_exposed_provenance_mut(start);
            GpuMemory::new((ggml().backend_dev_buffer_from_host_ptr)(self.handle(), pointer, bytes, bytes))
        }?;
        let addresses = ranges.iter().map(|range| memory.start + (range.start - start)).collect();
        Some((memory, addresses))
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |function: unsafe extern "C" fn(Handle) -> *const std::ffi::c_char| {
            // SAFETY: the device is ggml's, and keeps its strings.
            unsafe { CStr::from_ptr(function(self.handle())) }.to_string_lossy()
        };
        write!(f, "{} ({})", text(ggml().backend_dev_name), text(ggml().backend_dev_description))
    }
}

/// A buffer on a GPU. Nothing may be running on it when it is dropped.
pub struct GpuMemory {
    pub start: Address,
    pub len: usize,
}

impl GpuMemory {
    /// # Safety
    ///
    /// The buffer is null, or nothing else has it.
    unsafe fn new(buffer: Handle) -> Option<Self> {
        let call = ggml();
        // SAFETY: the caller's promise.
        (!buffer.is_null()).then(|| unsafe {
            // CUDA writes zeros behind the weights in any other kind of buffer.
            (call.backend_buffer_set_usage)(buffer, WEIGHTS_USAGE);
            let start = Address { buffer, data: (call.backend_buffer_get_base)(buffer) };
            Self { start, len: (call.backend_buffer_get_size)(buffer) }
        })
    }

    /// Nothing may be running on it.
    pub fn clear(&self) {
        // SAFETY: the buffer is ours.
        unsafe { (ggml().backend_buffer_clear)(self.start.buffer, 0) };
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        FREED.fetch_add(1, Relaxed);
        // SAFETY: the buffer is ours.
        unsafe { (ggml().backend_buffer_free)(self.start.buffer) };
    }
}

/// Copies to a GPU, and returns when that is done. Any thread may do so, also while a [`Stream`] computes.
///
/// # Safety
///
/// The address has room for the values in a GPU's buffer, and nothing is using those bytes.
pub unsafe fn upload<T: Copy>(values: &[T], to: Address) {
    let bytes = size_of_val(values);
    // SAFETY: the caller's promise.
    unsafe { (ggml().backend_tensor_set)(&mut Tensor::bytes(bytes, to), values.as_ptr().cast(), 0, bytes) };
}

/// # Safety
///
/// The address has that many values in a GPU's buffer, and nothing is writing to them.
pub unsafe fn download<T: Copy>(from: Address, values: &mut [T]) {
    let bytes = size_of_val(values);
    // SAFETY: the caller's promise.
    unsafe { (ggml().backend_tensor_get)(&Tensor::bytes(bytes, from), values.as_mut_ptr().cast(), 0, bytes) };
}

/// A backend of our own on a GPU. It computes while its caller goes on.
pub struct Stream {
    gpu: Gpu,
    backend: Handle,
    /// The value of [`FREED`] when it started.
    freed: u64,
    /// It lasts until the work is seen to have ended.
    running: Option<tracing::Span>,
}

// SAFETY: ggml's backends may be used by any one thread at a time.
unsafe impl Send for Stream {}

impl Stream {
    pub fn new(gpu: Gpu) -> Result<Self, GpuFailure> {
        // SAFETY: the device is ggml's, and that takes no parameters.
        let backend = unsafe { (ggml().backend_dev_init)(gpu.handle(), null()) };
        if backend.is_null() {
            return Err(GpuFailure("it cannot start a backend".into()));
        }
        Ok(Self { gpu, backend, freed: FREED.load(Relaxed), running: None })
    }

    /// Waits for the program before, and starts this one.
    ///
    /// # Safety
    ///
    /// Its tensors are in this GPU's buffers, which stay as they are until [`Self::wait`] or the next start has
    /// returned, and their shapes suit their operations.
    pub unsafe fn start(&mut self, program: &Program<'_>) -> Result<(), GpuFailure> {
        let (call, alignment) = (ggml(), self.gpu.alignment());
        for step in program.steps() {
            let is_aligned =
                step.all_sources().chain([step]).all(|node| node.data.addr().is_multiple_of(alignment));
            // SAFETY: the device is ggml's, and the step is valid.
            if !is_aligned || !unsafe { (call.backend_dev_supports_op)(self.gpu.handle(), &*step) } {
                return Err(GpuFailure(format!(
                    "it lacks {} for these experts",
                    step.op_name().to_string_lossy()
                )));
            }
        }
        self.wait();
        // A backend's old descriptors still name buffers that have been freed. Mesa 22's software driver follows them.
        if self.freed != FREED.load(Relaxed) && self.gpu.is_software() {
            *self = Self::new(self.gpu)?;
        }
        self.running = Some(tracing::debug_span!(parent: None, "compute"));
        // SAFETY: the caller's promise.
        match unsafe { program.give_to(self.backend, call.backend_graph_compute_async) } {
            SUCCESS => Ok(()),
            status => Err(GpuFailure(format!("it failed with status {status}"))),
        }
    }

    pub fn wait(&mut self) {
        if let Some(_running) = self.running.take() {
            let _waiting = tracing::debug_span!(parent: None, "wait");
            // SAFETY: the backend is ours.
            unsafe { (ggml().backend_synchronize)(self.backend) };
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.wait();
        // SAFETY: the backend is ours.
        unsafe { (ggml().backend_free)(self.backend) };
    }
}
