//! Sizes everything that an engine will allocate, before any of it is.

use bytesize::MIB;

use crate::actor::Workspace;
use crate::checkpoint::{Checkpoint, ExpertBank, Table};
use crate::codec::Dtype;
use crate::config::{Config, Device, ExpertConfig, Role};
use crate::error::{Result, ensure};
use crate::io::Files;
use crate::io::plan::expert_staging_bytes;
use crate::memory::budget::Ledger;
use crate::request::Priority;

/// Slot arrays start on a multiple of this, which suits SIMD and CUDA kernels.
pub(super) const SLOT_ARRAY_ALIGNMENT: usize = 256;

/// The part of a checkpoint that a configuration serves.
#[derive(Clone, Copy)]
pub(super) struct Served<'a> {
    pub tables: &'a [Table],
    pub banks: &'a [ExpertBank],
}

impl<'a> Served<'a> {
    pub fn new(checkpoint: &'a Checkpoint, config: &Config) -> Self {
        Self {
            tables: if config.rows.enabled { checkpoint.tables() } else { &[] },
            banks: if config.experts.is_some() { checkpoint.banks() } else { &[] },
        }
    }

    pub fn files(self) -> impl Iterator<Item = usize> {
        let planes = self.tables.iter().flat_map(|table| &table.planes);
        let shards = planes.flat_map(|plane| &plane.shards).map(|(_, extent)| extent);
        let experts = self.banks.iter().flat_map(ExpertBank::planes).flat_map(|plane| plane.extents());
        shards.chain(experts).map(|extent| extent.file)
    }
}

pub(super) struct BatchPlan {
    pub class: Priority,
    pub tokens: usize,
    pub rows: usize,
    pub staging_bytes: usize,
}

#[derive(Default)]
pub(super) struct ExpertPlan {
    /// For each bank.
    pub slots: Vec<usize>,
    pub slot_bytes: usize,
    /// Experts that can be in staging at once.
    pub loads: usize,
    pub load_bytes: usize,
}

pub(super) struct Plan {
    pub batches: Vec<BatchPlan>,
    /// The buffer of one row read, or 0 if no rows are served.
    pub sector_buffer_bytes: usize,
    pub experts: ExpertPlan,
    pub host: Ledger,
    pub device: Ledger,
}

impl Plan {
    pub fn new(served: Served<'_>, config: &Config, files: &Files) -> Result<Self> {
        let (queues, tables) = (config.pipeline.queues(), served.tables);
        let widest_row = tables.iter().map(|table| table.row_bytes(Dtype::Raw)).max();
        let sector_buffer_bytes = widest_row.map_or(0, |row| {
            // A row that starts on a sector's last byte is the worst case.
            (row + files.alignment())
                .max(config.io.max_row_read as usize)
                .next_multiple_of(files.staging_unit())
        });
        let classes = [
            (
                Priority::Decode,
                config.rows.decode_tokens.min(config.rows.batch_tokens),
                queues.decode_batches,
            ),
            (Priority::Prefill, config.rows.batch_tokens, queues.prefill_batches),
        ];
        let batch = |class, tokens: usize| {
            let rows = tokens * tables.iter().map(Table::heads).max()?;
            let staging_bytes = tables.iter().map(|table| Workspace::staging_bytes(table, tokens)).max()?;
            Some(BatchPlan { class, tokens, rows, staging_bytes })
        };
        let batches: Vec<BatchPlan> = classes
            .into_iter()
            .flat_map(|(class, tokens, count)| (0..count).filter_map(move |_| batch(class, tokens)))
            .collect();
        let experts = match &config.experts {
            Some(experts) if !served.banks.is_empty() => ExpertPlan::new(served.banks, experts, files)?,
            _ => ExpertPlan::default(),
        };

        let (mut host, mut device) = (Ledger::default(), Ledger::default());
        let row_staging = batches.iter().map(|batch| batch.staging_bytes).sum();
        host.add("row staging", row_staging);
        host.add("row lists", batches.iter().map(|batch| batch.rows * Workspace::BYTES_PER_ROW).sum());
        host.add(
            "reads in flight",
            sector_buffer_bytes * queues.reads * config.pipeline.replicas(Role::Reader),
        );
        host.add("expert staging", experts.loads * experts.load_bytes);
        if config.device == Device::Host {
            host.add("expert slots", experts.slot_bytes);
        } else {
            device.add("expert slots", experts.slot_bytes);
            device.add("row staging", row_staging);
            device.add(
                "decoding tables",
                tables.iter().map(|table| size_of_val(table.codec.value_table())).sum(),
            );
        }
        Ok(Self { batches, sector_buffer_bytes, experts, host, device })
    }
}

impl ExpertPlan {
    fn new(banks: &[ExpertBank], config: &ExpertConfig, files: &Files) -> Result<Self> {
        let slots: Vec<usize> = banks.iter().map(|bank| config.slots.min(bank.experts() as usize)).collect();
        let arrays = banks.iter().zip(&slots).flat_map(|(bank, slots)| {
            bank.planes()
                .iter()
                .map(move |plane| (slots * plane.bytes()).next_multiple_of(SLOT_ARRAY_ALIGNMENT))
        });
        let slot_bytes = arrays.fold(0, usize::saturating_add);
        let load_bytes = banks.iter().map(|bank| expert_staging_bytes(bank, files)).fold(1, usize::max);
        let top_k =
            banks.iter().zip(&slots).map(|(bank, &slots)| slots.min(bank.top_k().unwrap_or(1) as usize));
        let fewest_loads = top_k.fold(1, usize::max);

        let budget = (config.cache_mib * MIB) as usize;
        let needed = slot_bytes.saturating_add(fewest_loads * load_bytes);
        ensure!(
            needed <= budget,
            Capacity,
            "experts.cache_mib is {}, but {} slots in each of {} layers take {slot_bytes} bytes, and staging for \
             {fewest_loads} experts takes {}; raise it to {} or use fewer slots",
            config.cache_mib,
            config.slots,
            banks.len(),
            fewest_loads * load_bytes,
            needed.div_ceil(MIB as usize)
        );
        // Enough for the next layer's misses to be read while this one's are uploaded.
        let loads = ((budget - slot_bytes) / load_bytes).min((2 * fewest_loads).max(8));
        Ok(Self { slots, slot_bytes, loads, load_bytes })
    }
}
