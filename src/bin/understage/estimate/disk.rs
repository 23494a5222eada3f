//! Measures how long an acquire takes on this disk, with a real engine that has only a few slots.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;
use understage::unstable::lab::Drive;
use understage::{
    Acquire, Checkpoint, Config, Device, Engine, ExpertBank, ExpertConfig, Policy, RawBank, RawCheckpoint,
    RawPlane, SlotLayout,
};

use crate::{serving, terminal};

/// The largest acquire that is timed misses about this many bytes, which is enough to fill a disk's queue.
const MAX_MISSED_BYTES: usize = 32 << 20;
const SCRATCH_BYTES: usize = 256 << 20;
const ROUNDS: u32 = 4;
const TURN: Duration = Duration::from_millis(150);

pub struct Disk {
    /// With a token's worth of experts in flight.
    pub bytes_per_second: f64,
    /// The seconds by which a lone expert takes longer than its bytes do.
    latency: f64,
}

impl Disk {
    /// Reads `bank`'s experts, if the checkpoint is `own`. Holes cost no reads, so if it has some, or is not here, this
    /// writes a file in `folder` and reads that.
    pub fn measure(
        own: Option<&Checkpoint>,
        bank: &ExpertBank,
        folder: &Path,
        config: &Config,
    ) -> Result<Self> {
        if let Some(own) = own.filter(|own| own.warnings().is_empty())
            && !Drive::under(own)?.is_sparse()
        {
            return Self::of_bank(own, bank, config);
        }
        let (stand_in, _file) = write_stand_in(bank, folder).with_context(|| {
            format!(
                "no file to time the disk can be written in {}; --dir names another folder",
                folder.display()
            )
        })?;
        Self::of_bank(&stand_in, &stand_in.expert_banks()[0], config)
    }

    fn of_bank(checkpoint: &Checkpoint, bank: &ExpertBank, config: &Config) -> Result<Self> {
        let expert_bytes = bank.expert_bytes();
        let max_misses = bank.top_k().unwrap_or(1).min(bank.experts() / 2) as usize;
        let misses = (MAX_MISSED_BYTES / expert_bytes).max(2).min(max_misses).max(1);
        let mut experts = ExpertConfig::default();
        experts.slots = Some(misses);
        experts.layers = Some(vec![bank.layer()]);
        experts.layout = SlotLayout::Padded;
        experts.policy = Policy::Lru;
        let mut probe = Config::default();
        probe.io = config.io.clone();
        // The bytes are only timed.
        probe.io.check_download = false;
        probe.pipeline = config.pipeline.clone();
        probe.device = Device::Host;
        probe.rows.enabled = false;
        probe.experts = Some(experts);
        let engine = serving::open(checkpoint, &probe)?;

        // Going round all the experts makes LRU miss every time.
        let mut next_ids = (0..bank.experts()).cycle();
        let mut time = |count: usize| mean_seconds(&engine, bank, || next_ids.by_ref().take(count).collect());
        // The slots' first touches are not timed.
        time(misses)?;
        let mut one = 0.0;
        let mut several = 0.0;
        for _ in 0..ROUNDS {
            one += time(1)? / f64::from(ROUNDS);
            several += time(misses)? / f64::from(ROUNDS);
        }
        let each = several / misses as f64;
        Ok(Self { bytes_per_second: expert_bytes as f64 / each, latency: (one - each).max(0.0) })
    }

    /// The time to read so many of `bank`'s experts at once. A fraction of one stands for the chance of it.
    pub fn seconds(&self, bank: &ExpertBank, misses: f64) -> f64 {
        misses.min(1.0) * self.latency + misses * bank.expert_bytes() as f64 / self.bytes_per_second
    }
}

fn mean_seconds(engine: &Engine, bank: &ExpertBank, mut next_ids: impl FnMut() -> Vec<u32>) -> Result<f64> {
    terminal::check_interrupt()?;
    let started = Instant::now();
    let mut acquires = 0;
    while started.elapsed() < TURN {
        engine.acquire(&Acquire::new(bank.layer(), &next_ids()))?;
        acquires += 1;
    }
    Ok(started.elapsed().as_secs_f64() / f64::from(acquires))
}

/// A checkpoint of one bank with the same planes, and its file.
fn write_stand_in(bank: &ExpertBank, folder: &Path) -> Result<(Checkpoint, NamedTempFile)> {
    // The size comes from a header alone.
    ensure!(bank.expert_bytes() <= 4 * SCRATCH_BYTES, "one expert has {} bytes", bank.expert_bytes());
    let experts = (SCRATCH_BYTES / bank.expert_bytes()).clamp(4, 4096);
    let mut file = NamedTempFile::with_prefix_in(".understage-estimate-", folder)?;
    let mut stand_in = RawBank::new(0).top_k(bank.top_k().unwrap_or(1));
    let mut offset = 0;
    // A file system that compresses would not read much of anything regular.
    let mut random = fastrand::Rng::with_seed(0);
    for plane in bank.planes() {
        let mut bytes = vec![0; plane.bytes()];
        for _ in 0..experts {
            terminal::check_interrupt()?;
            random.fill(&mut bytes);
            file.write_all(&bytes)?;
        }
        stand_in = stand_in.plane(RawPlane::new(plane.name(), plane.bytes()).extent(
            file.path(),
            offset,
            experts as u32,
        ));
        offset += (experts * plane.bytes()) as u64;
    }
    file.as_file().sync_all()?;
    Ok((RawCheckpoint::new().bank(stand_in).open()?, file))
}
