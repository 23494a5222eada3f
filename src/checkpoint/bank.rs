//! One layer's routed experts: planes and extents.

use super::Extent;
use crate::error::{Result, ensure};

const MAX_EXPERTS: u64 = 1 << 20;

/// The routed experts of one layer.
#[derive(Debug)]
pub struct ExpertBank {
    layer: u32,
    experts: u32,
    top_k: Option<u32>,
    planes: Vec<Plane>,
}

/// One projection of a bank. Each expert has an equal, contiguous slice of its tensor.
#[derive(Debug)]
pub struct Plane {
    pub(super) name: &'static str,
    pub(super) encoding: String,
    pub(super) shape: [u64; 2],
    pub(super) experts: u64,
    pub(super) bytes: usize,
    pub(super) extent: Extent,
}

impl ExpertBank {
    /// `planes` is not empty, and `origin` names the checkpoint in errors.
    pub(super) fn new(
        layer: u32,
        top_k: Option<u32>,
        planes: Vec<Plane>,
        origin: &std::path::Path,
    ) -> Result<Self> {
        let (first, origin) = (&planes[0], origin.display());
        ensure!(
            first.experts <= MAX_EXPERTS,
            Checkpoint,
            "{origin}: tensor {} has {} experts, expected at most {MAX_EXPERTS}",
            first.tensor(),
            first.experts
        );
        for plane in &planes {
            ensure!(
                plane.experts == first.experts,
                Checkpoint,
                "{origin}: tensor {} has {} experts, expected {} as in {}",
                plane.tensor(),
                plane.experts,
                first.experts,
                first.tensor()
            );
        }
        Ok(Self { layer, experts: first.experts as u32, top_k: top_k.filter(|&k| k > 0), planes })
    }

    /// The model's number for the layer, from 0. Dense layers leave gaps.
    pub fn layer(&self) -> u32 {
        self.layer
    }

    /// Expert ids must be below this.
    pub fn experts(&self) -> u32 {
        self.experts
    }

    /// Experts routed for each token, if the checkpoint says.
    pub fn top_k(&self) -> Option<u32> {
        self.top_k
    }

    /// An expert's planes, in the order gate, up, down.
    pub fn planes(&self) -> &[Plane] {
        &self.planes
    }

    /// Bytes in all planes of one expert.
    pub fn expert_bytes(&self) -> usize {
        self.planes.iter().map(Plane::bytes).sum()
    }
}

impl Plane {
    /// `gate`, `up`, `down`, or `gate_up` where the gate's rows and then the up rows are fused.
    pub fn name(&self) -> &str {
        self.name
    }

    /// The tensor's name in the checkpoint.
    pub fn tensor(&self) -> &str {
        &self.extent.tensor
    }

    /// The stored type as its format names it, such as `IQ2_XXS` or `BF16`.
    pub fn encoding(&self) -> &str {
        &self.encoding
    }

    /// One expert's shape in stored elements, slowest dimension first.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// Bytes for one expert.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The tensor that holds an expert's plane, and the plane's offset in that tensor's file.
    pub(crate) fn locate(&self, expert: u32) -> (&Extent, u64) {
        (&self.extent, self.extent.offset + u64::from(expert) * self.bytes as u64)
    }

    pub(crate) fn extents(&self) -> &[Extent] {
        std::slice::from_ref(&self.extent)
    }
}
