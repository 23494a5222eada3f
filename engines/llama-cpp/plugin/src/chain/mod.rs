//! A layer's *chain*: the nodes from the first product with its experts to the sum of their results, such as gate, up,
//! GLU, down, the router's weights and the sum.
//!
//! Each tensor before the sum has a row for each *pair* of a token and one of its chosen experts, and that row depends
//! on no other pair. So the chain can be computed for one expert at a time, in whatever order the experts arrive.

pub mod batch;
pub mod group;
mod sum;

use anyhow::{Context, Result, ensure};

use crate::host::{Node, Op};
use crate::models::{self, ModelId, Role};
pub use sum::Sum;

pub struct Chain<'a> {
    pub layer: u32,
    /// `[choice, token]`.
    ids: Node<'a>,
    /// The nodes before the sum, in the graph's order.
    members: Vec<Member<'a>>,
    steps: Vec<Step<'a>>,
    inputs: Vec<Input<'a>>,
    /// It is missing if the split ends earlier, as it does for a LoRA or for llama-imatrix.
    pub sum: Option<Sum<'a>>,
}

#[derive(Clone, Copy)]
enum Member<'a> {
    /// An index into the steps.
    Step(usize),
    /// A node that lies among them and depends on none of them, such as the look-up of a scale.
    Aside(Node<'a>),
}

struct Step<'a> {
    node: Node<'a>,
    kind: Kind<'a>,
    operands: Vec<Operand>,
    /// Whether a later step has changed its memory in the graph. Here each step has rows of its own, so they would differ.
    is_overwritten: bool,
}

#[derive(Clone, Copy)]
enum Kind<'a> {
    /// With this plane of the expert. The node is the tensor that has it for all experts.
    Product(usize, Node<'a>),
    /// It adds a row of its second operand for each expert.
    Bias,
    /// A part of each row, which starts so many bytes into it.
    Part(usize),
    RowWise,
}

#[derive(Clone, Copy, PartialEq)]
enum Operand {
    Step(usize),
    Input(usize),
}

/// A tensor from outside the chain.
#[derive(Clone, Copy, PartialEq)]
struct Input<'a> {
    node: Node<'a>,
    /// Whether it is a weight with a row for each expert. Otherwise it has one for each pair, each token, or all of them.
    is_by_expert: bool,
}

impl<'a> Chain<'a> {
    /// The first of the nodes must be a product with this layer's experts.
    pub fn at_start_of(nodes: &[Node<'a>], model: ModelId, layer: u32) -> Result<Self> {
        let first = nodes[0];
        let ids = first.source(2).context("a product with experts has no ids")?;
        let mut chain =
            Self { layer, ids, members: Vec::new(), steps: Vec::new(), inputs: Vec::new(), sum: None };
        // The lengths of the three lists after the latest product.
        let mut kept = [0; 3];
        let mut has_last_product = false;
        for (position, &node) in nodes.iter().enumerate() {
            if has_last_product && chain.end_with_sum(&nodes[position..]) {
                return Ok(chain);
            }
            let plane = match models::served_by(node).map(|served| (served.model, served.role)) {
                None => None,
                Some((its_model, Role::Experts { layer: its_layer, plane, is_last }))
                    if its_model == model && its_layer == layer =>
                {
                    has_last_product = is_last;
                    Some(plane)
                }
                Some(_) => break,
            };
            if plane.is_none() && node.all_sources().all(|source| chain.step_of(source).is_none()) {
                chain.members.push(Member::Aside(node));
                continue;
            }
            let Some(step) = chain.step(node, plane) else { break };
            chain.members.push(Member::Step(chain.steps.len()));
            chain.steps.push(step);
            if plane.is_some() {
                kept = [chain.members.len(), chain.steps.len(), chain.inputs.len()];
            }
        }
        ensure!(kept[0] > 0, "{} has a type or shape that the plug-in cannot compute", first.name());
        chain.members.truncate(kept[0]);
        chain.steps.truncate(kept[1]);
        chain.inputs.truncate(kept[2]);
        Ok(chain)
    }

    /// How many of the nodes it spans.
    pub fn length(&self) -> usize {
        self.members.len() + self.sum.as_ref().map_or(0, |sum| sum.length)
    }

    /// The tensors of experts that it multiplies by.
    pub fn weights(&self) -> impl Iterator<Item = Node<'a>> {
        self.steps
            .iter()
            .filter_map(|step| if let Kind::Product(_, weights) = step.kind { Some(weights) } else { None })
    }

    fn step_of(&self, node: Node<'a>) -> Option<usize> {
        self.steps.iter().position(|step| step.node == node)
    }

    /// `None` if the node cannot be computed one pair at a time.
    fn step(&mut self, node: Node<'a>, plane: Option<usize>) -> Option<Step<'a>> {
        let has_pairs = node.has_float_rows() && node.shape[1..3] == self.ids.shape[..2];
        if !has_pairs || !(node.op() == Op::View || node.is_to_be_computed()) {
            return None;
        }
        let has_our_ids = node.source(2) == Some(self.ids);
        let first = node.source(0)?;
        let (kind, operands) = match (node.op(), plane) {
            (Op::ExpertProduct, Some(plane)) if has_our_ids => {
                (Kind::Product(plane, first), vec![self.operand(node.source(1)?)?])
            }
            (Op::ExpertBias, _) if has_our_ids => {
                let bias = node.source(1).filter(|bias| bias.is_host_weight() && bias.is_float_matrix())?;
                (Kind::Bias, vec![self.operand(first)?, self.input(Input { node: bias, is_by_expert: true })])
            }
            (Op::View, _) => {
                let offset = (node.data as usize).checked_sub(first.data as usize)?;
                let stays_in_row = node.strides[1..3] == first.strides[1..3]
                    && offset / size_of::<f32>() + node.extent(0) <= first.extent(0);
                (stays_in_row.then_some(Kind::Part(offset))?, vec![self.operand(first)?])
            }
            (Op::RowWise, _) => {
                (Kind::RowWise, node.all_sources().map(|source| self.operand(source)).collect::<Option<_>>()?)
            }
            _ => return None,
        };
        if node.is_view() && node.op() != Op::View {
            self.step_of(node.owner())?;
            self.steps.iter_mut().for_each(|step| step.is_overwritten |= step.node.owner() == node.owner());
        }
        Some(Step { node, kind, operands, is_overwritten: false })
    }

    fn operand(&mut self, source: Node<'a>) -> Option<Operand> {
        if let Some(step) = self.step_of(source) {
            return (!self.steps[step].is_overwritten).then_some(Operand::Step(step));
        }
        let spreads =
            |dimension: usize| [1, self.ids.shape[dimension - 1]].contains(&source.shape[dimension]);
        (source.has_float_rows() && spreads(1) && spreads(2))
            .then(|| self.input(Input { node: source, is_by_expert: false }))
    }

    fn input(&mut self, input: Input<'a>) -> Operand {
        let index = self.inputs.iter().position(|&known| known == input).unwrap_or(self.inputs.len());
        if index == self.inputs.len() {
            self.inputs.push(input);
        }
        Operand::Input(index)
    }

    /// The steps whose rows go back into the graph's memory, because a node after the chain may need them. After a
    /// sum, none does.
    ///
    /// ggml gives a tensor's memory to a later one once nothing needs it. Those tensors are left out, and must be:
    /// a later expert's rows would overwrite an earlier one's results.
    fn outputs(&self) -> Vec<usize> {
        let node_of = |member: &Member<'a>| match *member {
            Member::Step(step) => self.steps[step].node,
            Member::Aside(node) => node,
        };
        let mut outputs = Vec::new();
        for (position, member) in self.members.iter().enumerate().filter(|_| self.sum.is_none()) {
            let Member::Step(step) = *member else { continue };
            let bytes = self.steps[step].node.owner().bytes();
            let later = self.members[position + 1..].iter().map(node_of).filter(|node| !node.is_view());
            let is_reused =
                later.map(Node::bytes).any(|other| other.start < bytes.end && bytes.start < other.end);
            if !matches!(self.steps[step].kind, Kind::Part(_)) && !is_reused {
                outputs.push(step);
            }
        }
        outputs
    }
}
