//! From a tensor's name to what serves it.

use super::Checkpoint;

/// What an engine serves in place of a tensor, or of a part of one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum TensorRole {
    /// One plane of a layer's experts.
    #[non_exhaustive]
    Experts {
        /// The model's number for the layer.
        layer: u32,
        /// Whether the bank is one of [`Checkpoint::chunk_banks`].
        chunk_experts: bool,
        /// An index into [`ExpertBank::planes`](crate::ExpertBank::planes).
        plane: usize,
        /// The expert, if the tensor holds only one of several.
        expert: Option<u32>,
    },
    /// Consecutive rows of a table, or their scales.
    #[non_exhaustive]
    Rows {
        /// An index into [`Checkpoint::tables`].
        table: usize,
        /// The first row's id in the table. It is not 0 if the table has earlier shards.
        table_row: u64,
        /// That row's index in the tensor. It is not 0 if the tensor holds earlier tables.
        tensor_row: u64,
        /// How many there are.
        rows: u64,
    },
}

impl Checkpoint {
    /// What is served in place of the tensor with this name. That is nothing if the application must load it
    /// itself, and several things if tables share it.
    pub fn roles_of(&self, tensor: &str) -> Vec<TensorRole> {
        let mut roles = Vec::new();
        if let Some(whole) = self.0.table_tensors.iter().find(|extent| extent.tensor == tensor) {
            for (table, plane) in self
                .tables()
                .iter()
                .enumerate()
                .flat_map(|(index, table)| table.planes.iter().map(move |plane| (index, plane)))
            {
                let row_bytes = plane.bytes as u64;
                let shards = plane.shards.iter().filter(|(_, extent)| extent.tensor == tensor);
                roles.extend(shards.map(|(table_row, extent)| TensorRole::Rows {
                    table,
                    table_row: *table_row,
                    tensor_row: (extent.offset - whole.offset) / row_bytes,
                    rows: extent.len / row_bytes,
                }));
            }
            return roles;
        }
        let Some(&(bank, plane, extent)) = self.expert_tensors().get(tensor) else { return roles };
        let has_own_tensors = self.banks()[bank].planes()[plane].extents().len() > 1;
        vec![TensorRole::Experts {
            layer: self.banks()[bank].layer(),
            chunk_experts: bank >= self.expert_banks().len(),
            plane,
            expert: has_own_tensors.then_some(extent),
        }]
    }

    /// A loader asks for every tensor, and there may be 100,000, so they are indexed at the first look-up.
    fn expert_tensors(&self) -> &ExpertTensors {
        self.0.expert_tensors.get_or_init(|| {
            let mut tensors = ExpertTensors::new();
            for (bank, planes) in self.banks().iter().map(|bank| bank.planes()).enumerate() {
                for (plane, extents) in planes.iter().map(|plane| plane.extents()).enumerate() {
                    let named = extents
                        .iter()
                        .zip(0..)
                        .map(|(extent, at)| (extent.tensor.clone(), (bank, plane, at)));
                    tensors.extend(named);
                }
            }
            tensors
        })
    }
}

/// For each tensor of experts, the indices of its bank, its plane, and its extent in that plane.
pub(super) type ExpertTensors = std::collections::HashMap<String, (usize, usize, u32)>;
