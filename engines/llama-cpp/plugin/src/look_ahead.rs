//! Guesses the next layer's experts, by running its router on this layer's input.
//!
//! The hidden state changes little from one layer to the next. The engine measures which guesses are worth reading.

use anyhow::Result;

use crate::host::{Cpu, Node, Op, Program, Tensor};

/// More nodes than lie between a router's product and its ids in any architecture.
const MAX_DEPTH: usize = 16;

/// How a layer scores its experts. It leaves out what only some architectures add, such as groups of experts.
#[derive(Clone)]
pub struct Router {
    /// The product with the input, and then row-wise steps.
    steps: Vec<Step>,
}

#[derive(Clone)]
struct Step {
    node: Tensor,
    /// The product's matrix, or a bias. Its data lives as long as the model.
    weight: Option<Tensor>,
}

impl Router {
    /// The router that gives these ids, if its weights are in host memory.
    pub fn behind(ids: Node<'_>) -> Option<Self> {
        let leaf = |weight: Node<'_>| weight.at(weight.data);
        let path: Vec<Node<'_>> =
            std::iter::successors(Some(ids), |node| node.source(0)).take(MAX_DEPTH).collect();
        let length = path.iter().position(|node| node.op() == Op::Product)?;
        let product = path[length];
        let matrix =
            product.source(0).filter(|matrix| matrix.is_host_weight() && matrix.shape[2..] == [1, 1])?;
        let mut steps = vec![Step { node: *product, weight: Some(leaf(matrix)) }];
        for &node in path[..length].iter().rev().filter(|node| node.op() == Op::RowWise) {
            let is_bias = |weight: Node<'_>| {
                weight.is_host_weight()
                    && !weight.data.is_null()
                    && weight.shape == [product.shape[0], 1, 1, 1]
            };
            if node.has_float_rows() && node.shape == product.shape && node.all_sources().skip(1).all(is_bias)
            {
                steps.push(Step { node: *node, weight: node.source(1).map(leaf) });
            }
        }
        (!matrix.data.is_null()).then_some(Self { steps })
    }

    /// Up to `top_k` ids for each row of `input`, which has `width` floats. All the likeliest come first.
    pub fn guess(&self, cpu: &mut Cpu, input: &[f32], width: usize, top_k: usize) -> Result<Vec<u32>> {
        let Some(matrix) = self.steps[0].weight.filter(|matrix| matrix.extent(0) == width) else {
            return Ok(Vec::new());
        };
        let experts = matrix.extent(1);
        let tokens = input.len() / width;
        let mut scores = vec![0.0; experts * tokens];
        let mut program = Program::default();
        let mut previous = program.add(Tensor::floats(width, tokens, input.as_ptr().cast_mut()));
        for (index, step) in self.steps.iter().enumerate() {
            // The steps after the product work in place.
            let mut result = Tensor::floats(experts, tokens, scores.as_mut_ptr()).computed_like(&step.node);
            let weight = step.weight.map_or(std::ptr::null(), |weight| program.add(weight));
            result.sources[..2].copy_from_slice(&if index == 0 {
                [weight, previous]
            } else {
                [previous, weight]
            });
            previous = program.add_step(result);
        }
        // SAFETY: the model is computing, so its weights are valid. The shapes were checked above and in `behind`.
        unsafe { cpu.run(&program) }?;

        let ranked = |scores: &[f32]| {
            let mut ids: Vec<u32> = (0..experts as u32).collect();
            let by_score = |a: &u32, b: &u32| scores[*b as usize].total_cmp(&scores[*a as usize]);
            ids.select_nth_unstable_by(top_k.min(experts - 1), by_score).0.sort_unstable_by(by_score);
            ids
        };
        let rankings: Vec<Vec<u32>> = scores.chunks(experts).map(ranked).collect();
        Ok((0..top_k.min(experts)).flat_map(|rank| rankings.iter().map(move |ids| ids[rank])).collect())
    }
}
