//! Finds routed experts among a checkpoint's tensors.

mod counts;
pub(super) mod gguf;
mod groups;
mod modules;
mod names;
pub(super) mod safetensors;
mod shapes;

/// The variants sort as a slot's planes do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Projection {
    Gate,
    Up,
    GateUp,
    Down,
}

impl Projection {
    const ALL: [Self; 4] = [Self::Gate, Self::Up, Self::GateUp, Self::Down];

    fn name(self) -> &'static str {
        ["gate", "up", "gate_up", "down"][self as usize]
    }

    /// The projections that a layer must have. Some models have no gate in any layer.
    fn required(fused: bool, gated: bool) -> &'static [Self] {
        match (fused, gated) {
            (true, _) => &[Self::GateUp, Self::Down],
            (false, true) => &[Self::Gate, Self::Up, Self::Down],
            (false, false) => &[Self::Up, Self::Down],
        }
    }
}

/// Names a bank. Routed banks sort before chunk banks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct BankId {
    chunks: bool,
    layer: u32,
}
