//! Guesses the next layer's experts, by running its router on this layer's input.
//!
//! The hidden state changes little from one layer to the next. The engine measures which guesses are worth reading.

use std::sync::Arc;

use anyhow::Result;

use crate::host::gpu::{Gpu, download};
use crate::host::{Address, Cpu, Node, Op, Program, Quantisation, Tensor, ggml};

/// More nodes than lie between a router's product and its ids in any architecture.
const MAX_DEPTH: usize = 16;

/// Given one token's scores, it changes the guesses as the real choices will be changed.
pub type Adjust = Arc<dyn Fn(&[f32], &mut [u32]) -> Result<()> + Send + Sync>;

/// How a layer scores its experts. It leaves out what only some architectures add, such as groups of experts.
#[derive(Clone)]
pub struct Router {
    /// The product with the input, and then row-wise steps.
    steps: Vec<Step>,
    /// The GPU that has its matrix, if any.
    pub gpu: Option<Gpu>,
    adjust: Adjust,
}

#[derive(Clone)]
struct Step {
    node: Tensor,
    /// The product's matrix, or a bias. Its data lives as long as the model.
    weight: Option<Tensor>,
    /// How many bytes the weight has on a GPU, if it is there.
    gpu_bytes: Option<usize>,
    /// What the weight points to, once it has been copied.
    _copy: Option<Arc<[u128]>>,
}

impl Step {
    /// It is `None` if the weight cannot be read, as when it has been repacked.
    fn new(node: Node<'_>, weight: Option<Node<'_>>) -> Option<Self> {
        let gpu_bytes = weight.and_then(|weight| Gpu::holding(weight).map(|_| weight.bytes().len()));
        let is_readable =
            |weight: Node<'_>| gpu_bytes.is_some() || weight.is_host_weight() && !weight.data.is_null();
        let leaf = weight.map(|weight| weight.at(weight.address()));
        weight.is_none_or(is_readable).then_some(Self { node: *node, weight: leaf, gpu_bytes, _copy: None })
    }

    /// # Safety
    ///
    /// The model is loaded.
    unsafe fn on_host(&self) -> Self {
        let Some((weight, bytes)) = self.weight.zip(self.gpu_bytes) else { return self.clone() };
        let (copy, start) = room_for(bytes);
        // SAFETY: the caller's promise, and the copy has room for the weight.
        unsafe { download(weight.address(), std::slice::from_raw_parts_mut(start.data, bytes)) };
        Self { node: self.node, weight: Some(weight.at(start)), gpu_bytes: None, _copy: Some(copy) }
    }

    /// Replaces a matrix of floats with a copy in 8 bits, which guesses as well in a quarter of the time.
    ///
    /// # Safety
    ///
    /// The weight is on the host, and valid.
    unsafe fn quantise(&mut self) {
        let kind = Quantisation::Q8_0;
        let is_suitable =
            |matrix: &Tensor| matrix.is_float_matrix() && matrix.extent(0).is_multiple_of(kind.values);
        let Some(matrix) = self.weight.filter(is_suitable) else { return };
        let [width, height] = [matrix.extent(0), matrix.extent(1)];
        let (copy, start) = room_for(width / kind.values * kind.bytes * height);
        // SAFETY: the caller's promise, and the copy has room for that many rows.
        unsafe {
            let (rows, width) = (matrix.shape[1], matrix.shape[0]);
            (ggml().quantize_chunk)(
                kind.element_type,
                matrix.data.cast(),
                start.data,
                0,
                rows,
                width,
                std::ptr::null(),
            );
        }
        (self.weight, self._copy) = (Some(Tensor::quantised(kind, [width, height], start)), Some(copy));
    }
}

/// Memory that is aligned for any type, and where it starts.
fn room_for(bytes: usize) -> (Arc<[u128]>, Address) {
    let mut memory: Arc<[u128]> = std::iter::repeat_n(0, bytes.div_ceil(size_of::<u128>())).collect();
    let start = Address::of(Arc::make_mut(&mut memory).as_mut_ptr());
    (memory, start)
}

impl Router {
    /// The router that gives these ids, if its weights can be read.
    pub fn behind(ids: Node<'_>, adjust: Adjust) -> Option<Self> {
        let path: Vec<Node<'_>> =
            std::iter::successors(Some(ids), |node| node.source(0)).take(MAX_DEPTH).collect();
        let length = path.iter().position(|node| node.op() == Op::Product)?;
        let product = path[length];
        let matrix = product.source(0).filter(|matrix| matrix.shape[2..] == [1, 1])?;
        let mut steps = vec![Step::new(product, Some(matrix))?];
        for &node in path[..length].iter().rev().filter(|node| node.op() == Op::RowWise) {
            let is_bias = |weight: Node<'_>| weight.shape == [product.shape[0], 1, 1, 1];
            if node.has_float_rows() && node.shape == product.shape && node.all_sources().skip(1).all(is_bias)
            {
                steps.extend(Step::new(node, node.source(1)));
            }
        }
        Some(Self { steps, gpu: Gpu::holding(matrix), adjust })
    }

    /// The same router, with copies of the weights that are on a GPU. Only such a one can guess.
    ///
    /// # Safety
    ///
    /// The model is loaded.
    pub unsafe fn on_host(&self) -> Self {
        // SAFETY: the caller's promise.
        let mut steps: Vec<Step> = self.steps.iter().map(|step| unsafe { step.on_host() }).collect();
        // SAFETY: as above.
        unsafe { steps[0].quantise() };
        Self { steps, ..self.clone() }
    }

    /// Up to `top_k` ids for each row of `input`, which has `width` floats. All the likeliest come first.
    pub fn guess(&self, cpu: &mut Cpu, input: &[f32], width: usize, top_k: usize) -> Result<Vec<u32>> {
        let Some(matrix) = self.steps[0].weight.filter(|matrix| matrix.extent(0) == width) else {
            return Ok(Vec::new());
        };
        let experts = matrix.extent(1);
        let tokens = input.len() / width;
        let mut scores = vec![0.0f32; experts * tokens];
        let mut program = Program::default();
        let result = Tensor::floats(experts, tokens, Address::of(scores.as_mut_ptr()));
        program.add(
            &self.steps[0].node,
            result,
            [matrix, Tensor::floats(width, tokens, Address::of(input.as_ptr()))],
        );
        // The steps after the product work in place.
        self.steps[1..]
            .iter()
            .for_each(|step| program.add(&step.node, result, [result].into_iter().chain(step.weight)));
        // SAFETY: the model is computing, so its weights are valid. The shapes were checked above and in `behind`.
        unsafe { cpu.run(&program) }?;

        let ranked = |scores: &[f32]| {
            let mut ids: Vec<u32> = (0..experts as u32).collect();
            let by_score = |a: &u32, b: &u32| scores[*b as usize].total_cmp(&scores[*a as usize]);
            ids.select_nth_unstable_by(top_k.min(experts - 1), by_score).0.sort_unstable_by(by_score);
            ids
        };
        let mut rankings: Vec<Vec<u32>> = scores.chunks(experts).map(ranked).collect();
        if let [ids] = &mut rankings[..] {
            (self.adjust)(&scores, &mut ids[..top_k.min(experts)])?;
        }
        Ok((0..top_k.min(experts)).flat_map(|rank| rankings.iter().map(move |ids| ids[rank])).collect())
    }
}
