//! A layer's *chain*: the nodes from the first product with its experts to the last, such as gate, up, GLU and down.
//!
//! Each tensor of a chain has a row for each *pair* of a token and one of its chosen experts, and that row depends on
//! no other pair. So the chain can be computed for one expert at a time, in whatever order the experts arrive.

mod compute;

use anyhow::{Context, Result, ensure};

use crate::host::{Node, Op};
use crate::models::{self, ModelId, Role};

pub struct Chain<'a> {
    layer: u32,
    /// `[choice, token]`.
    ids: Node<'a>,
    /// All the nodes that it spans, in the graph's order.
    members: Vec<Member<'a>>,
    steps: Vec<Step<'a>>,
    /// The tensors from outside that have a row for each pair, each token, or all of them.
    inputs: Vec<Node<'a>>,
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
    operands: Vec<Operand<'a>>,
    /// For a view or an operation in place: the step whose rows it shares, and how many floats into them it starts.
    shares: Option<(usize, usize)>,
}

#[derive(Clone, Copy)]
enum Operand<'a> {
    Step(usize),
    Input(usize),
    /// A plane of the expert, and the tensor that has it for all experts.
    Plane(usize, Node<'a>),
    /// The ids for a product with one expert's plane, which are all 0.
    PlaneIds,
    /// A weight with a row for each expert, and the ids that pick this expert's.
    Bias(Node<'a>),
    BiasIds,
}

impl<'a> Chain<'a> {
    /// The first of the nodes must be a product with this layer's experts.
    pub fn at_start_of(nodes: &[Node<'a>], model: ModelId, layer: u32) -> Result<Self> {
        let first = nodes[0];
        let ids = first.source(2).context("a product with experts has no ids")?;
        let mut chain = Self { layer, ids, members: Vec::new(), steps: Vec::new(), inputs: Vec::new() };
        // The lengths of the three lists after the last product.
        let mut kept = [0; 3];
        for &node in nodes {
            let plane = match models::served_by(node).map(|served| (served.model, served.role)) {
                None => None,
                Some((its_model, Role::Experts { layer: its_layer, plane, .. }))
                    if its_model == model && its_layer == layer =>
                {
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
        self.members.len()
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
        let operands = match (node.op(), plane) {
            (Op::ExpertProduct, Some(plane)) if has_our_ids => {
                vec![
                    Operand::Plane(plane, node.source(0)?),
                    self.operand(node.source(1)?)?,
                    Operand::PlaneIds,
                ]
            }
            (Op::ExpertBias, _) if has_our_ids => {
                let bias = node.source(1).filter(|bias| bias.is_host_weight())?;
                vec![self.operand(node.source(0)?)?, Operand::Bias(bias), Operand::BiasIds]
            }
            (Op::RowWise | Op::View, _) => (0..)
                .map_while(|index| node.source(index))
                .map(|source| self.operand(source))
                .collect::<Option<_>>()?,
            _ => return None,
        };
        if node.owner() == node {
            return Some(Step { node, operands, shares: None });
        }
        let owner = node.owner();
        let offset = (node.data as usize).checked_sub(owner.data as usize)? / size_of::<f32>();
        let stays_in_row =
            node.strides[1..3] == owner.strides[1..3] && offset + node.extent(0) <= owner.extent(0);
        stays_in_row.then_some(Step { node, operands, shares: Some((self.step_of(owner)?, offset)) })
    }

    fn operand(&mut self, source: Node<'a>) -> Option<Operand<'a>> {
        if let Some(step) = self.step_of(source) {
            return Some(Operand::Step(step));
        }
        let spreads =
            |dimension: usize| [1, self.ids.shape[dimension - 1]].contains(&source.shape[dimension]);
        if !(source.has_float_rows() && spreads(1) && spreads(2)) {
            return None;
        }
        let index = self.inputs.iter().position(|&input| input == source).unwrap_or(self.inputs.len());
        if index == self.inputs.len() {
            self.inputs.push(source);
        }
        Some(Operand::Input(index))
    }

    /// The steps whose rows go back into the graph's memory, because a node after the chain may need them.
    ///
    /// ggml gives a tensor's memory to a later one once nothing needs it. Those tensors are left out, and must be:
    /// a later expert's rows would overwrite an earlier one's results.
    fn outputs(&self) -> Vec<usize> {
        let node_of = |member: &Member<'a>| match *member {
            Member::Step(step) => self.steps[step].node,
            Member::Aside(node) => node,
        };
        let mut outputs = Vec::new();
        for (position, member) in self.members.iter().enumerate() {
            let Member::Step(step) = *member else { continue };
            let bytes = self.steps[step].node.bytes();
            let later = self.members[position + 1..].iter().map(node_of).filter(|&node| node.owner() == node);
            let is_reused =
                later.map(Node::bytes).any(|other| other.start < bytes.end && bytes.start < other.end);
            if self.steps[step].shares.is_none() && !is_reused {
                outputs.push(step);
            }
        }
        outputs
    }
}
