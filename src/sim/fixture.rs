//! Small checkpoints, with the oracle's answers, and engines on them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use tempfile::TempDir;

use super::{platform, world};
use crate::engine::assemble::{Assembly, plan};
use crate::runtime::ActorSet;
use crate::tooling::oracle::Oracle;
use crate::tooling::synth::DeepSeek;
use crate::{Checkpoint, Config, Device, DirectIo, Dtype, Engine, ExpertConfig, Lease, Pipeline};
use crate::{MemoryPlan, OpenOptions, RawBank, RawCheckpoint, RawPlane, RawTable, Result};

pub(super) const EXPERTS: u32 = 10;
pub(super) const TOP_K: usize = 2;

pub(super) struct Fixture {
    pub checkpoint: Checkpoint,
    pub mirrors: Vec<PathBuf>,
    oracle: Oracle,
    rows: RefCell<HashMap<(usize, u64, Dtype), Vec<u8>>>,
    /// By layer and id.
    experts: Vec<Vec<Vec<u8>>>,
    folder: TempDir,
}

impl Fixture {
    pub fn new(checkpoint: Checkpoint, folder: TempDir) -> Self {
        let oracle = Oracle::open(&checkpoint).unwrap();
        let banks = checkpoint.expert_banks().iter();
        let experts =
            banks.map(|bank| (0..EXPERTS).map(|id| oracle.expert(bank, id).unwrap()).collect()).collect();
        Self { checkpoint, mirrors: Vec::new(), oracle, rows: RefCell::default(), experts, folder }
    }

    /// Two hashed tables, and experts of three planes.
    pub fn deepseek() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let model = DeepSeek {
            table_bytes: Some(200_000),
            experts: EXPERTS,
            top_k: TOP_K as u32,
            ..DeepSeek::small()
        };
        model.blueprint().write(&folder.path().join("model"), false, &mut |_| true).unwrap();
        Self::new(Checkpoint::open(folder.path().join("model")).unwrap(), folder)
    }

    /// A table in two shards, and tiny experts of two sizes, none of it aligned.
    pub fn ragged() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model");
        let mut random = fastrand::Rng::with_seed(1);
        std::fs::write(&path, (0..330_000).map(|_| random.u8(..)).collect::<Vec<u8>>()).unwrap();
        let table = RawTable::new(0, 34).encoding("Q8_0").extent(&path, 20_001, 300).extent(&path, 7, 500);
        let bank = |layer: u32, bytes: usize| {
            let plane = |name, bytes, at| {
                RawPlane::new(name, bytes).extent(&path, at + 100_000 * u64::from(layer), EXPERTS)
            };
            RawBank::new(layer)
                .top_k(TOP_K as u32)
                .plane(plane("up", bytes, 41_003))
                .plane(plane("scale", 4, 40_900))
        };
        let description =
            RawCheckpoint::new().table(table).bank(bank(0, 5001)).bank(bank(1, 5001)).bank(bank(2, 700));
        Self::new(description.open().unwrap(), folder)
    }

    /// Gives its one file so many mirrors, or mends them.
    pub fn copy_mirrors(&mut self, count: usize) {
        self.mirrors = (0..count).map(|number| self.folder.path().join(format!("mirror-{number}"))).collect();
        for mirror in &self.mirrors {
            std::fs::copy(&self.checkpoint.files()[0].path, mirror).unwrap();
        }
    }

    pub fn cache_path(&self) -> PathBuf {
        self.folder.path().join("cache")
    }

    /// So that a seed does not depend on those before it.
    pub fn remove_cache(&self) {
        let _ = std::fs::remove_file(self.cache_path());
    }

    pub fn append_row(&self, out: &mut Vec<u8>, table: usize, row: u64, dtype: Dtype) {
        let mut rows = self.rows.borrow_mut();
        out.extend_from_slice(
            rows.entry((table, row, dtype)).or_insert_with(|| self.oracle.row(table, row, dtype).unwrap()),
        );
    }

    pub fn expert(&self, layer: u32, id: u32) -> &[u8] {
        &self.experts[layer as usize][id as usize]
    }

    /// Each of a lease's planes, with its right bytes.
    fn planes<'a>(
        &'a self,
        layer: u32,
        lease: &'a Lease,
    ) -> impl Iterator<Item = (&'a crate::Buffer, &'a [u8])> {
        let pairs = lease.ids().iter().zip(lease.slots());
        pairs.filter(|&(&id, &slot)| (id, slot) != (crate::Acquire::NONE, crate::Acquire::NONE)).flat_map(
            move |(&id, &slot)| {
                let mut rest = self.expert(layer, id);
                lease
                    .planes(slot)
                    .unwrap()
                    .iter()
                    .map(move |plane| (plane, rest.split_off(..plane.len()).unwrap()))
            },
        )
    }

    pub fn check_lease(&self, layer: u32, lease: &Lease) {
        assert!(
            self.planes(layer, lease).all(|(plane, right)| holds(plane, right)),
            "layer {layer}: {lease:?} is wrong"
        );
    }

    pub fn plan(&self, config: &Config) -> MemoryPlan {
        plan(&self.checkpoint, &for_this_world(config), &platform()).unwrap()
    }

    pub fn open(&self, config: &Config) -> Result<Engine> {
        self.open_with_changed_actors(config, |_| {})
    }

    /// `change` may replace actors before they start.
    pub fn open_with_changed_actors(
        &self,
        config: &Config,
        change: impl FnOnce(&mut ActorSet),
    ) -> Result<Engine> {
        let config = for_this_world(config);
        let platform = platform();
        let mut assembly = Assembly::new(&self.checkpoint, &config, OpenOptions::new(), &platform)?;
        change(&mut assembly.actors);
        let engine = assembly.start()?;
        let info = engine.info();
        world(|world| {
            world.is_open = true;
            let host_bytes = world.host_bytes.load(Relaxed) as u64;
            world.require(host_bytes <= info.host_bytes, "host memory stays within the plan");
            let device_bytes = world.device.allocated_bytes() as u64;
            world.require(device_bytes <= info.device_bytes, "device memory stays within the plan");
        });
        Ok(engine)
    }

    /// Fails unless every slot of every layer can be taken over, which a lost reference or slot prevents.
    pub fn check_all_slots(&self, engine: &Engine, slots: usize) {
        for layer in 0..self.experts.len() as u32 {
            for first in [0, EXPERTS - slots as u32] {
                let ids: Vec<u32> = (first..).take(slots).collect();
                self.check_lease(layer, &engine.acquire(&crate::Acquire::new(layer, &ids)).unwrap());
            }
        }
    }
}

pub(super) fn holds(buffer: &crate::Buffer, bytes: &[u8]) -> bool {
    match buffer.as_slice() {
        Some(host) => host == bytes,
        None => world(|world| {
            world.device.bytes(buffer.address(), buffer.len()).is_some_and(|found| found == bytes)
        }),
    }
}

/// The same configuration, with direct I/O if this world's disk has it.
pub(super) fn for_this_world(config: &Config) -> Config {
    let mut config = config.clone();
    config.io.direct =
        if world(|world| world.disk.alignment) == 1 { DirectIo::Off } else { DirectIo::Required };
    config
}

/// A configuration with small reads and batches, and no row cache. `pipeline` is the text of a pipeline file.
pub(super) fn config(device: Device, slots: usize, pipeline: &str) -> Config {
    let pipeline = Pipeline::from_toml(pipeline).unwrap();
    let mut config = Config {
        pipeline,
        device,
        experts: Some(ExpertConfig { slots: Some(slots), cache_mib: Some(2), ..ExpertConfig::default() }),
        ..Config::default()
    };
    config.io.expert_read = 4096;
    config.io.max_row_read = 1024;
    config.rows.batch_tokens = 4;
    config.rows.decode_tokens = 1;
    config.rows.cache_mib = Some(0);
    config
}
