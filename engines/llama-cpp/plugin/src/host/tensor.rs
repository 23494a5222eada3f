//! ggml's tensors, which are also the nodes of its graphs.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};

use super::functions::ContextOptions;
use super::symbols::function;
use super::{Handle, ggml};

/// Values of `ggml_type`. They are stored in GGUF files, so they never change.
pub(super) const F32: c_int = 0;
const I8: c_int = 24;
pub(super) const I32: c_int = 26;
/// A value of `ggml_backend_buffer_usage`.
pub(super) const WEIGHTS_USAGE: c_int = 1;

/// A value of `ggml_tensor_flag`.
const OUTPUT_FLAG: i32 = 2;

/// A sort uses only the first of its parameters. From this one on, we keep [`NOTE_TAG`] and then a note.
const NOTE_START: usize = 11;
const NOTE_TAG: i32 = i32::from_le_bytes(*b"ustg");

/// One of ggml's types, whose blocks have so many values in so many bytes.
#[derive(Clone, Copy)]
pub struct Quantisation {
    pub element_type: c_int,
    pub values: usize,
    pub bytes: usize,
}

impl Quantisation {
    pub const Q8_0: Self = Self { element_type: 8, values: 32, bytes: 34 };
    pub const Q4_K: Self = Self { element_type: 12, values: 256, bytes: 144 };
}

/// The flag of a node that is to be computed, or 0 in versions where all are.
static COMPUTE_FLAG: AtomicI32 = AtomicI32::new(0);

/// A place in host memory, or in one of a GPU's buffers.
#[derive(Clone, Copy)]
pub struct Address {
    /// Null for the host.
    pub(super) buffer: Handle,
    pub data: *mut u8,
}

// SAFETY: it is plain data. Whoever follows it must know that it is valid.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

impl Address {
    pub fn of<T>(pointer: *const T) -> Self {
        Self { buffer: null_mut(), data: pointer.cast_mut().cast() }
    }
}

/// So many bytes further on.
impl std::ops::Add<usize> for Address {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self { data: self.data.wrapping_add(bytes), ..self }
    }
}

/// A `ggml_tensor`. A copy is a description that owns nothing, and whose pointers may dangle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Tensor {
    pub element_type: c_int,
    buffer: Handle,
    /// The extent of each dimension, the innermost first. A *row* is one run along the innermost.
    pub shape: [i64; 4],
    /// The bytes from one index to the next, in each dimension.
    pub strides: [usize; 4],
    op: c_int,
    op_parameters: [i32; 16],
    flags: i32,
    pub sources: [*const Tensor; 10],
    /// The tensor whose memory this one shares, if any.
    viewed: *const Tensor,
    view_offset: usize,
    pub data: *mut u8,
    name: [u8; 64],
    extra: *mut c_void,
    padding: [u8; 8],
}

// SAFETY: a description is plain data. Whoever follows its pointers must know that they are valid.
unsafe impl Send for Tensor {}
// SAFETY: as above.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// `count` rows of `width` floats, shaped as one expert's input for `count` tokens.
    pub fn floats(width: usize, count: usize, at: Address) -> Self {
        Self::dense(F32, size_of::<f32>(), [width, 1, count], at)
    }

    pub fn ids(shape: [usize; 2], at: Address) -> Self {
        Self::dense(I32, size_of::<i32>(), [shape[0], shape[1], 1], at)
    }

    pub(super) fn bytes(count: usize, at: Address) -> Self {
        Self::dense(I8, 1, [count, 1, 1], at)
    }

    /// A quantised matrix, whose width is a multiple of the type's blocks.
    pub fn quantised(
        Quantisation { element_type, values, bytes }: Quantisation,
        [width, height]: [usize; 2],
        at: Address,
    ) -> Self {
        let mut matrix = Self::dense(element_type, bytes, [width / values, height, 1], at);
        matrix.shape[0] = width as i64;
        matrix
    }

    /// A tensor with no gaps, whose elements have `size` bytes.
    fn dense(
        element_type: c_int,
        size: usize,
        [x, y, z]: [usize; 3],
        Address { buffer, data }: Address,
    ) -> Self {
        Self {
            element_type,
            buffer,
            shape: [x as i64, y as i64, z as i64, 1],
            strides: [size, size * x, size * x * y, size * x * y * z],
            op: 0,
            op_parameters: [0; 16],
            flags: 0,
            sources: [null(); 10],
            viewed: null(),
            view_offset: 0,
            data,
            name: [0; 64],
            extra: null_mut(),
            padding: [0; 8],
        }
    }

    /// Makes this the result of `node`'s operation, on sources that are still to be set.
    pub fn computed_like(self, node: &Self) -> Self {
        Self {
            op: node.op,
            op_parameters: node.op_parameters,
            flags: COMPUTE_FLAG.load(Relaxed),
            name: node.name,
            ..self
        }
    }

    pub fn with_parameters_of(self, node: &Self) -> Self {
        Self { op_parameters: node.op_parameters, ..self }
    }

    /// The same type and shape at another address, as a leaf.
    pub fn at(&self, address: Address) -> Self {
        let leaf = Self::dense(self.element_type, 0, [0; 3], address);
        Self { shape: self.shape, strides: self.strides, name: self.name, ..leaf }
    }

    /// For a tensor of experts: a single one, at another address.
    pub fn one_expert_at(&self, address: Address) -> Self {
        let mut one = self.at(address);
        (one.shape[2], one.strides[3]) = (1, one.strides[2]);
        one
    }

    /// For the result of [`Self::floats`]: the same rows, in two dimensions.
    pub fn as_matrix(mut self) -> Self {
        self.shape.swap(1, 2);
        self.strides[2] = self.strides[3];
        self
    }

    pub fn address(&self) -> Address {
        Address { buffer: self.buffer, data: self.data }
    }

    pub fn extent(&self, dimension: usize) -> usize {
        self.shape[dimension] as usize
    }

    pub fn name(&self) -> &str {
        CStr::from_bytes_until_nul(&self.name).ok().and_then(|name| name.to_str().ok()).unwrap_or_default()
    }

    /// Changes its name to one that no file has, or back again.
    pub fn toggle_hidden_name(&mut self) {
        // That turns a letter into a control character.
        self.name[0] ^= 0x60;
    }

    /// Whether it has up to three dimensions, and rows of floats with no gaps in them.
    pub fn has_float_rows(&self) -> bool {
        self.element_type == F32 && self.strides[0] == size_of::<f32>() && self.shape[3] == 1
    }

    /// Whether it has two dimensions, and floats with no gaps.
    pub fn is_float_matrix(&self) -> bool {
        self.has_float_rows() && self.strides[1] == self.extent(0) * size_of::<f32>() && self.shape[2] == 1
    }

    /// Whether the application reads it after its graph.
    pub fn is_output(&self) -> bool {
        self.flags & OUTPUT_FLAG != 0
    }
}

/// Compares [`Tensor`] with tensors that ggml has made, and learns [`COMPUTE_FLAG`].
pub(super) fn check_layout() -> Result<()> {
    /// What a context keeps beside each tensor.
    const HEADER_BYTES: usize = 32;
    let call = ggml();
    // SAFETY: the context has room for these tensors and a graph, and outlives their use. No pointer in them is followed.
    unsafe {
        let bytes = (call.tensor_overhead)().saturating_sub(HEADER_BYTES);
        ensure!(bytes == size_of::<Tensor>(), "a tensor has {bytes} bytes, expected {}", size_of::<Tensor>());
        let context = (call.init)(ContextOptions::new(1 << 16));
        let whole = (call.set_name)((call.new_tensor_3d)(context, F32, 5, 3, 2), c"whole".as_ptr());
        let part = (call.view_1d)(context, whole, 5, 20);
        let [scaled, ids] = [(call.scale)(context, part, 2.0), (call.new_tensor_3d)(context, I32, 1, 1, 1)];
        let product = (call.mul)(context, whole, scaled);
        let flags = (*product).flags;
        (call.build_forward_expand)((call.new_graph_custom)(context, 8, false), product);
        let is_alike = (*whole).shape == [5, 3, 2, 1]
            && (*whole).strides == [4, 20, 60, 120]
            && (*whole).name() == "whole"
            && (*ids).element_type == I32
            && ((*part).viewed, (*part).view_offset) == (whole.cast_const(), 20)
            && (*scaled).op_parameters[0] == 2f32.to_bits() as i32
            && (&(*product).sources)[..3] == [whole.cast_const(), scaled, null()]
            && Node::new(product).op() == Op::RowWise;
        COMPUTE_FLAG.store((*product).flags & !flags, Relaxed);
        (call.free)(context);
        ensure!(is_alike, "a tensor's fields are not where they are expected");
        Ok(())
    }
}

/// The kinds of operation that matter here. ggml's numbers for them differ between versions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    /// Multiplies each token's input by the experts that its ids name.
    ExpertProduct,
    /// Adds the bias of the expert that each id names.
    ExpertBias,
    Product,
    GetRows,
    Repeat,
    Copy,
    /// Each row of the result depends only on the same row of each source.
    RowWise,
    /// It computes nothing.
    View,
    Other,
}

/// A tensor of a graph that ggml has handed over, with all the tensors that it leads to.
#[derive(Clone, Copy)]
pub struct Node<'a>(&'a Tensor);

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl std::ops::Deref for Node<'_> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        self.0
    }
}

impl<'a> Node<'a> {
    /// # Safety
    ///
    /// The tensor, its buffer and those that it leads to stay valid for `'a`.
    pub unsafe fn new(tensor: *const Tensor) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { &*tensor })
    }

    fn follow(pointer: *const Tensor) -> Option<Self> {
        // SAFETY: it comes from a node, so the promise made to `new` covers it.
        unsafe { pointer.as_ref() }.map(Self)
    }

    pub fn source(self, index: usize) -> Option<Self> {
        Self::follow(self.0.sources[index])
    }

    pub fn all_sources(self) -> impl Iterator<Item = Self> {
        self.0.sources.into_iter().filter_map(Self::follow)
    }

    /// The tensor that owns this one's memory.
    pub fn owner(self) -> Self {
        Self::follow(self.viewed).unwrap_or(self)
    }

    pub fn is_view(self) -> bool {
        !self.viewed.is_null()
    }

    pub fn op_name(self) -> &'static CStr {
        // SAFETY: the number is ggml's own, and the name is a static string.
        unsafe { CStr::from_ptr((ggml().op_name)(self.0.op)) }
    }

    /// The same, but for an operation such as `UNARY` it names the function.
    pub fn function_name(self) -> &'static CStr {
        // SAFETY: that is the function's signature, the tensor is valid, and the name is a static string.
        unsafe {
            let describe = function::<unsafe extern "C" fn(*const Tensor) -> *const c_char>("ggml_op_desc");
            describe.map_or(self.op_name(), |describe| CStr::from_ptr(describe(self.0)))
        }
    }

    /// Whether it is `whole`, or a view of the first values of each of its rows.
    pub fn is_start_of_each_row_of(self, whole: Self) -> bool {
        self.owner() == whole
            && self.view_offset == 0
            && self.shape[1..] == whole.shape[1..]
            && self.strides[..2] == whole.strides[..2]
    }

    /// What [`Self::write_note_on_sort`] has left on it.
    pub fn note_on_sort(self) -> Option<[u32; 4]> {
        let is_noted = self.element_type == I32 && self.op_parameters[NOTE_START] == NOTE_TAG;
        is_noted.then(|| std::array::from_fn(|index| self.op_parameters[NOTE_START + 1 + index] as u32))
    }

    /// For a product of experts: leaves a note on the sort that gives its ids.
    ///
    /// # Safety
    ///
    /// The ids are a sort or a view of one. No `Node` of that sort is in use, and no other thread is using the graph.
    pub unsafe fn write_note_on_sort(self, note: [u32; 4]) {
        let ids = self.0.sources[2];
        // SAFETY: the ids are valid.
        let viewed = unsafe { (*ids).viewed };
        let sort = if viewed.is_null() { ids } else { viewed }.cast_mut();
        for (index, word) in [NOTE_TAG].into_iter().chain(note.map(|word| word as i32)).enumerate() {
            // SAFETY: the caller's promise. ggml's memory is writable, and it reads none of these parameters.
            unsafe { (*sort).op_parameters[NOTE_START + index] = word };
        }
    }

    pub fn op(self) -> Op {
        match self.op_name().to_bytes() {
            b"MUL_MAT_ID" => Op::ExpertProduct,
            b"ADD_ID" => Op::ExpertBias,
            b"MUL_MAT" => Op::Product,
            b"GET_ROWS" => Op::GetRows,
            b"REPEAT" => Op::Repeat,
            b"CONT" => Op::Copy,
            b"GLU" | b"UNARY" | b"CLAMP" | b"SCALE" | b"SQR" | b"SQRT" | b"MUL" | b"DIV" | b"ADD"
            | b"LOG" | b"POOL_1D" | b"SOFT_MAX" => Op::RowWise,
            b"VIEW" | b"RESHAPE" | b"PERMUTE" | b"TRANSPOSE" => Op::View,
            _ => Op::Other,
        }
    }

    pub fn is_to_be_computed(self) -> bool {
        // A node without the flag is on a branch of the graph that is not taken.
        let flag = COMPUTE_FLAG.load(Relaxed);
        self.flags & flag == flag && !self.shape.contains(&0) && self.op() != Op::View
    }

    /// The addresses of its data.
    pub fn bytes(self) -> Range<usize> {
        // SAFETY: the tensor is valid.
        self.data as usize..self.data as usize + unsafe { (ggml().nbytes)(self.0) }
    }

    /// Whether it is a weight of a loaded model, or a view of one.
    pub fn is_weight(self) -> bool {
        let buffer = self.owner().buffer;
        // SAFETY: the buffer is valid.
        !buffer.is_null() && unsafe { (ggml().backend_buffer_get_usage)(buffer) } == WEIGHTS_USAGE
    }

    /// Whether it is a weight whose bytes the CPU can read as they are stored.
    pub fn is_host_weight(self) -> bool {
        self.is_weight() && !self.owner().data.is_null() && self.is_in_host_buffer()
    }

    pub fn is_in_host_buffer(self) -> bool {
        // SAFETY: the buffer is valid.
        self.buffer().is_some_and(|(buffer, _)| unsafe { (ggml().backend_buffer_is_host)(buffer) })
    }

    /// The buffer that holds it, and that buffer's size.
    pub fn buffer(self) -> Option<(Handle, usize)> {
        let buffer = self.owner().buffer;
        // SAFETY: the buffer is valid.
        (!buffer.is_null()).then(|| (buffer, unsafe { (ggml().backend_buffer_get_size)(buffer) }))
    }

    /// Its values as ids, the innermost dimension first.
    ///
    /// # Safety
    ///
    /// Its graph is being computed, and it has its value.
    pub unsafe fn read_ids(self) -> Vec<i32> {
        assert!(self.element_type == I32 && self.shape[3] == 1, "{} does not hold ids", self.name());
        let mut ids = Vec::with_capacity(self.extent(0) * self.extent(1) * self.extent(2));
        for z in 0..self.extent(2) {
            for y in 0..self.extent(1) {
                let start = z * self.strides[2] + y * self.strides[1];
                // SAFETY: the indices are within the shape.
                let id = |x| unsafe { self.data.add(start + x * self.strides[0]).cast::<i32>().read() };
                ids.extend((0..self.extent(0)).map(id));
            }
        }
        ids
    }

    /// Appends its values to `floats`, with no gaps.
    ///
    /// # Safety
    ///
    /// As for [`Self::read_ids`].
    pub unsafe fn read_floats(self, floats: &mut Vec<f32>) {
        for z in 0..self.extent(2) {
            for y in 0..self.extent(1) {
                // SAFETY: the row is within the tensor.
                floats
                    .extend_from_slice(unsafe { std::slice::from_raw_parts(self.row(y, z), self.extent(0)) });
            }
        }
    }

    /// # Safety
    ///
    /// Its graph is being computed, and nothing else needs the memory that ggml has given it.
    pub unsafe fn write_row(self, y: usize, z: usize, floats: &[f32]) {
        assert_eq!(floats.len(), self.extent(0));
        // SAFETY: the row is within the tensor, and has that many floats.
        unsafe { self.row(y, z).copy_from_nonoverlapping(floats.as_ptr(), floats.len()) };
    }

    /// # Safety
    ///
    /// As for [`Self::write_row`], as long as the result lasts.
    pub unsafe fn floats_mut(self) -> &'a mut [f32] {
        assert!(self.is_float_matrix());
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.data.cast(), self.extent(0) * self.extent(1)) }
    }

    /// Its first row.
    ///
    /// # Safety
    ///
    /// As for [`Self::floats_mut`], and it has a row.
    pub unsafe fn ids_mut(self) -> &'a mut [u32] {
        assert!(self.element_type == I32 && self.strides[0] == size_of::<u32>());
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.data.cast(), self.extent(0)) }
    }

    fn row(self, y: usize, z: usize) -> *mut f32 {
        assert!(self.has_float_rows() && y < self.extent(1) && z < self.extent(2));
        self.data.wrapping_add(y * self.strides[1] + z * self.strides[2]).cast()
    }
}
