//! The values that a chain is computed on: which experts the tokens chose, and the inputs' rows.

use anyhow::Result;
use understage::Acquire;

use super::{Chain, Input, Member, Operand};
use crate::host::{Cpu, Program};

pub struct Batch<'a> {
    pub chain: &'a Chain<'a>,
    /// Each pair's expert, token after token. A pair is an index into these.
    pub ids: Vec<u32>,
    /// All the pairs, by their expert and then ascending.
    pairs: Vec<usize>,
    /// Each input's rows, with no gaps.
    pub inputs: Vec<&'a [f32]>,
    /// From [`Chain::outputs`].
    pub(super) outputs: Vec<usize>,
}

impl<'a> Batch<'a> {
    /// Runs the unrelated nodes that ggml scheduled inside the chain. It copies the chain's inputs to `copies` first,
    /// because ggml may reuse their memory.
    ///
    /// # Safety
    ///
    /// ggml wants the chain computed now, and the nodes before it have been.
    pub unsafe fn read(chain: &'a Chain<'a>, cpu: &mut Cpu, copies: &'a mut Vec<Vec<f32>>) -> Result<Self> {
        // SAFETY: the caller's promise. The id -1 becomes `Acquire::NONE`.
        let ids = unsafe { chain.ids.read_ids() }.into_iter().map(|id| id as u32).collect();
        copies.resize_with(copies.len().max(chain.inputs.len()), Vec::new);
        copies.iter_mut().for_each(Vec::clear);
        for member in &chain.members {
            match *member {
                // SAFETY: its sources are earlier nodes, and none of them is a step.
                Member::Aside(node) if node.is_to_be_computed() => unsafe { cpu.run(&Program::of(node)) }?,
                Member::Aside(_) => {}
                Member::Step(step) => {
                    for operand in &chain.steps[step].operands {
                        if let Operand::Input(input) = *operand
                            && copies[input].is_empty()
                            && !chain.inputs[input].is_by_expert
                        {
                            // SAFETY: this is the point of the graph at which the step would read it.
                            unsafe { chain.inputs[input].node.read_floats(&mut copies[input]) };
                        }
                    }
                }
            }
        }
        let rows = |(input, copy): (&Input<'a>, &'a Vec<f32>)| match input.is_by_expert {
            // SAFETY: it is a matrix of the model's, on the host, which nothing writes to.
            true => unsafe {
                std::slice::from_raw_parts(
                    input.node.data.cast(),
                    input.node.extent(0) * input.node.extent(1),
                )
            },
            false => &copy[..],
        };
        Ok(Self::new(chain, ids, chain.inputs.iter().zip(&*copies).map(rows).collect()))
    }

    fn new(chain: &'a Chain<'a>, ids: Vec<u32>, inputs: Vec<&'a [f32]>) -> Self {
        let mut pairs: Vec<usize> = (0..ids.len()).collect();
        pairs.sort_by_key(|&pair| ids[pair]);
        Self { chain, ids, pairs, inputs, outputs: chain.outputs() }
    }

    /// Up to so many of the first tokens, as if each of their choices were the very first one.
    pub fn sample(&self, tokens: usize) -> Self {
        Self::new(
            self.chain,
            vec![self.ids[0]; self.top_k() * tokens.min(self.tokens())],
            self.inputs.clone(),
        )
    }

    pub fn top_k(&self) -> usize {
        self.chain.ids.extent(0)
    }

    pub fn tokens(&self) -> usize {
        self.ids.len() / self.top_k()
    }

    pub fn pairs_of(&self, expert: u32) -> &[usize] {
        let start = self.pairs.partition_point(|&pair| self.ids[pair] < expert);
        &self.pairs[start..self.pairs.partition_point(|&pair| self.ids[pair] <= expert)]
    }

    /// The floats in each of an input's rows.
    pub fn width_of(&self, input: usize) -> usize {
        self.chain.inputs[input].node.extent(0)
    }

    /// The floats that an input would have in a batch of `growth` times as many tokens, at most.
    pub fn input_floats(&self, input: usize, growth: usize) -> usize {
        self.inputs[input].len() * if self.chain.inputs[input].is_by_expert { 1 } else { growth }
    }

    /// Which of an input's rows is a pair's.
    pub fn row_index(&self, input: usize, pair: usize) -> usize {
        let Input { node, is_by_expert } = self.chain.inputs[input];
        let (choice, token) = (pair % self.top_k(), pair / self.top_k());
        if is_by_expert {
            self.ids[pair] as usize
        } else {
            token % node.extent(2) * node.extent(1) + choice % node.extent(1)
        }
    }

    pub fn row(&self, input: usize, pair: usize) -> &'a [f32] {
        let width = self.width_of(input);
        &self.inputs[input][self.row_index(input, pair) * width..][..width]
    }

    /// The first product's input and its width, if it has a row for each token. The next router sees much the same.
    pub fn hidden_states(&self) -> Option<(&'a [f32], usize)> {
        (self.chain.inputs[0].node.extent(1) == 1).then(|| (self.inputs[0], self.width_of(0)))
    }

    /// Writes a pair's row of a step into the graph's memory.
    ///
    /// # Safety
    ///
    /// As for [`Self::read`], and the step is one of the outputs.
    pub(super) unsafe fn write(&self, step: usize, pair: usize, row: &[f32]) {
        // SAFETY: the inputs have been copied, and no later node of the chain has this memory.
        unsafe { self.chain.steps[step].node.write_row(pair % self.top_k(), pair / self.top_k(), row) };
    }

    /// Gives zeros to the outputs of the pairs that name no expert, or else to those of all pairs.
    ///
    /// # Safety
    ///
    /// As for [`Self::read`].
    pub unsafe fn write_zeros(&self, is_for_all: bool) {
        let pairs = if is_for_all { &self.pairs } else { self.pairs_of(Acquire::NONE) };
        for &step in self.outputs.iter().filter(|_| !pairs.is_empty()) {
            let zeros = vec![0.0; self.chain.steps[step].node.extent(0)];
            // SAFETY: the caller's promise.
            pairs.iter().for_each(|&pair| unsafe { self.write(step, pair, &zeros) });
        }
    }
}
