//! The part of a checkpoint that a configuration serves.

use std::collections::BTreeSet;

use crate::checkpoint::{Checkpoint, ExpertBank, Extent, Table};
use crate::codec::Dtype;
use crate::config::{Config, ExpertConfig, SIZE_THE_EXPERTS};
use crate::error::{Result, ensure, error};

pub(in crate::engine) struct Served<'a> {
    pub tables: &'a [Table],
    /// The routed banks, then the chunk banks, whether or not they are served.
    pub banks: &'a [ExpertBank],
    /// How many of them are routed.
    pub routed: usize,
    /// `None` if no bank is served.
    pub experts: Option<ExpertConfig>,
}

impl<'a> Served<'a> {
    pub fn new(checkpoint: &'a Checkpoint, config: &Config) -> Result<Self> {
        let experts = config.served_experts();
        let layers: Vec<u32> = checkpoint.expert_banks().iter().map(ExpertBank::layer).collect();
        let mut listed = experts.iter().flat_map(|experts| &experts.layers).flatten();
        if let Some(layer) = listed.find(|layer| layers.binary_search(layer).is_err()) {
            return Err(error!(
                Config,
                "experts.layers has {layer}, which has no routed experts, expected some of {layers:?}"
            ));
        }
        let experts = experts.filter(|experts| layers.iter().any(|&layer| experts.serves_layer(layer)));
        let is_sized = experts.as_ref().is_none_or(|experts| experts.sized_by().is_some());
        ensure!(is_sized || config.memory.total.is_some(), Config, "{SIZE_THE_EXPERTS}");
        Ok(Self {
            tables: if config.rows.enabled { checkpoint.tables() } else { &[] },
            banks: checkpoint.banks(),
            routed: layers.len(),
            experts,
        })
    }

    /// Those of the banks that are served.
    pub fn bank_indices(&self) -> impl Iterator<Item = usize> {
        let is_served = |bank: &ExpertBank| {
            self.experts.as_ref().is_some_and(|experts| experts.serves_layer(bank.layer()))
        };
        (0..self.banks.len()).filter(move |&index| is_served(&self.banks[index]))
    }

    /// The stored rows of all the tables.
    pub fn table_bytes(&self) -> u64 {
        self.tables.iter().map(|table| table.rows() * table.row_bytes(Dtype::Raw) as u64).sum()
    }

    /// The stored experts of all the served banks.
    pub fn expert_bytes(&self) -> u64 {
        let banks = self.bank_indices().map(|index| &self.banks[index]);
        banks.map(|bank| u64::from(bank.experts()) * bank.expert_bytes() as u64).sum()
    }

    pub fn files(&self) -> impl Iterator<Item = usize> {
        self.extents().map(|extent| extent.file)
    }

    pub fn extents(&self) -> impl Iterator<Item = &'a Extent> {
        let planes = self.tables.iter().flat_map(|table| &table.planes);
        let shards = planes.flat_map(|plane| &plane.shards).map(|(_, extent)| extent);
        let expert_planes = self.bank_indices().flat_map(|index| self.banks[index].planes());
        shards.chain(expert_planes.flat_map(|plane| plane.extents()))
    }

    pub fn file_on_each_drive(&self, checkpoint: &Checkpoint) -> Vec<usize> {
        let mut drives = BTreeSet::new();
        self.files().filter(|&file| drives.insert(checkpoint.files()[file].device())).collect()
    }
}
