//! The tables under test, and the engine as one side of a comparison.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use understage::unstable::lab::Drive;
use understage::unstable::synth::{DeepSeek, Qwen};
use understage::unstable::sys::command::machine::{file_system, io_uring_refusal};
use understage::{Backend, Buffer, Checkpoint, Config, Device, DirectIo, Dtype, Engine, Gather, Sequence};

use super::texts::{self, TEXT_VOCABULARY};
use super::{Arguments, BaselineKind, Family, Text, Workload, figures, name};
use crate::output::{cannot_write_in, scratch_folder};
use crate::{serving, synth, terminal};

/// Engram's default cache. An Engram token has five times the stored bytes of a Qwen token.
const ENGRAM_CACHE_MIB: u64 = 1024;

/// The folder that the synthetic tables are written to.
pub struct TableFolder {
    folder: PathBuf,
    _removed_on_drop: Option<TempDir>,
}

impl TableFolder {
    pub fn new(arguments: &Arguments) -> Result<Self> {
        let parent = arguments.dir.clone().unwrap_or_else(std::env::temp_dir);
        // Gigabytes written there would fill the memory, and measure no drive.
        ensure!(
            arguments.dir.is_some() || !is_in_memory(&parent),
            "{} is held in memory; choose a folder on the drive to measure with --dir",
            parent.display()
        );
        if arguments.keep {
            std::fs::create_dir_all(&parent).with_context(|| cannot_write_in(&parent))?;
            return Ok(Self { folder: parent, _removed_on_drop: None });
        }
        let folder = scratch_folder(Some(&parent), "understage-bench-")?;
        Ok(Self { folder: folder.path().to_owned(), _removed_on_drop: Some(folder) })
    }

    /// The path of a checkpoint of this family and size. It is written, without holes, unless it exists. One
    /// that exists is whole, because it gets its name only once it is written.
    pub fn table(&self, family: Family, bytes: u64) -> Result<PathBuf> {
        let stem = format!("{}-{bytes}", name(family));
        let table_bytes = Some(bytes);
        let (file, blueprint) = match family {
            Family::Qwen => (stem, Qwen { table_bytes, bf16: false, seed: 0 }.blueprint()?),
            Family::Engram => {
                (stem + ".gguf", DeepSeek { table_bytes, expert_layers: 0, ..DeepSeek::small() }.blueprint())
            }
        };
        let path = self.folder.join(file);
        if !path.exists() {
            terminal::note(format_args!("writing {}", path.display()));
            synth::write(&blueprint, &path, false)?;
        }
        Ok(path)
    }
}

fn is_in_memory(path: &Path) -> bool {
    file_system(path).is_some_and(|(kind, _)| kind == "tmpfs")
}

/// A checkpoint to measure, and the configuration to serve it with.
pub struct Subject {
    pub family: Family,
    pub checkpoint: Checkpoint,
    pub drive: Drive,
    pub config: Config,
    /// All the host memory that the engine plans, in bytes.
    pub budget: u64,
}

impl Subject {
    /// `notes` gets whatever a reader of the figures must know.
    pub fn open(path: &Path, config: &Config, notes: &mut Vec<String>) -> Result<Self> {
        let checkpoint = Checkpoint::open(path)?;
        let Some(table) = checkpoint.tables().first().filter(|table| table.vocab_size() > 0) else {
            anyhow::bail!("{} has no n-gram table to measure{}", path.display(), serving::notes(&checkpoint));
        };
        let family = if checkpoint.family().contains("deepseek") { Family::Engram } else { Family::Qwen };
        let drive = Drive::under(&checkpoint)?;
        let mut config = config.clone();
        // The bytes are only timed, and a note says if they are holes.
        config.io.check_download = false;
        let mut note = |applies: bool, text: &str| {
            if applies {
                notes.push(format!("{}: {text}", name(family)));
            }
        };
        config = crate::serving::without_experts(&config);
        if drive.alignment().is_err() && config.io.direct == DirectIo::Auto {
            config.io.direct = DirectIo::Off;
        }
        let has_budget = config.memory.total.is_some() || config.memory.host_budget.is_some();
        let is_unbudgeted = config.backend == Backend::Disk && !has_budget;
        if family == Family::Engram && is_unbudgeted && config.rows.cache_mib.is_none() {
            config.rows.cache_mib = Some(ENGRAM_CACHE_MIB);
            let fits = Engine::plan(&checkpoint, &config)?.refusal.is_none();
            note(
                !fits,
                "a 1 GiB cache does not fit in this machine's memory, so the cache is the default one",
            );
            if !fits {
                config.rows.cache_mib = None;
            }
        }
        note(
            config.io.direct == DirectIo::Off,
            "the engine reads through the page cache, so mmap's is not limited",
        );
        note(
            config.device != Device::Host,
            "the engine delivers to the GPU, and the baselines only to the host",
        );
        note(drive.is_sparse(), "the files are sparse or compressed, so reads may not reach the drive");
        note(is_in_memory(path), "the files are held in memory, so no read reaches a drive");
        note(table.vocab_size() < TEXT_VOCABULARY, "the vocabulary is small, so every text repeats more");
        let budget = Engine::plan(&checkpoint, &config)?.host.iter().map(|(_, bytes)| bytes).sum();
        Ok(Self { family, checkpoint, drive, config, budget })
    }

    pub fn describe(&self) -> Result<Value> {
        let engine = serving::open(&self.checkpoint, &self.config)?;
        Ok(json!({
            "family": self.family,
            "table_bytes": self.drive.bytes(),
            "rows_per_token": self.rows_per_token(),
            "engine": serving::modes(&engine),
            "budget_bytes": self.budget,
            "cache_bytes": engine.info().cache_bytes,
        }))
    }

    pub fn rows_per_token(&self) -> usize {
        self.checkpoint.tables().iter().map(|table| table.heads()).sum()
    }

    pub fn token_bytes(&self, dtype: Dtype) -> usize {
        self.checkpoint.tables().iter().map(|table| table.heads() * table.row_bytes(dtype)).sum()
    }

    /// About the number of tokens that need `rows` rows in all. A family with more rows for each token thus
    /// gets fewer tokens, and takes no longer.
    pub fn tokens_for(&self, rows: usize) -> usize {
        (rows / self.rows_per_token()).next_power_of_two().clamp(32, texts::TEXT_TOKENS)
    }

    pub fn tokens(&self, text: Text, count: usize) -> Result<Vec<u32>> {
        texts::tokens(text, count, self.checkpoint.tables()[0].vocab_size())
    }

    /// A fresh engine, with nothing of the tables in the page cache.
    pub fn cold_engine(&self, config: &Config) -> Result<Engine> {
        self.drive.drop_cache();
        Ok(Engine::open(&self.checkpoint, config)?)
    }

    fn lacks_direct_io(&self) -> Option<String> {
        self.drive.alignment().err().map(|cause| format!("direct I/O fails on {cause}"))
    }

    fn lacks_direct_ring(&self) -> Option<String> {
        let refusal = || io_uring_refusal().map(|cause| format!("io_uring is not available: {cause}"));
        self.lacks_direct_io().or_else(refusal)
    }

    /// Why the workload cannot run here, if it cannot.
    pub fn obstacle_to(&self, workload: Workload) -> Option<String> {
        let pinned = (self.config.backend != Backend::Disk).then(|| "pinned tables need no reads".to_owned());
        let uncached = (self.config.rows.cache_mib == Some(0)).then(|| "rows.cache_mib is 0".to_owned());
        match workload {
            Workload::Limit => pinned.or_else(|| self.lacks_direct_ring()),
            Workload::Cached => uncached.or_else(|| self.lacks_direct_io()),
            Workload::Scale => pinned,
            _ => None,
        }
    }

    /// Why the baseline cannot run here, if it cannot.
    pub fn obstacle_to_baseline(&self, baseline: BaselineKind) -> Option<String> {
        match baseline {
            BaselineKind::Freetoken => self.lacks_direct_ring(),
            BaselineKind::Pread => self.lacks_direct_io(),
            BaselineKind::Mmap | BaselineKind::None => None,
        }
    }
}

/// One of an engine's callers, with a destination for its requests.
pub struct Caller {
    buffer: Option<Buffer>,
}

impl Caller {
    pub fn new(engine: &Engine, subject: &Subject, tokens: usize) -> Result<Self> {
        let len = tokens * subject.token_bytes(Dtype::Bf16);
        let buffer =
            if engine.device() == Device::Host { touched(len).into() } else { engine.buffer(len)? };
        Ok(Self { buffer: Some(buffer) })
    }

    /// Gathers, and returns the time from the call until the last byte is in place.
    pub fn gather(&mut self, engine: &Engine, sequences: &[Sequence<'_>]) -> Result<Duration> {
        terminal::check_interrupt()?;
        let buffer = self.buffer.take().context("the engine lost a buffer")?;
        let started = Instant::now();
        self.buffer = Some(engine.gather_into(&Gather::new(sequences, Dtype::Bf16), buffer)?);
        Ok(started.elapsed())
    }

    /// The checksum of the last request's rows.
    pub fn checksum(&self) -> Result<u64> {
        let buffer = self.buffer.as_ref().context("the engine lost a buffer")?;
        if let Some(bytes) = buffer.as_slice() {
            return Ok(figures::checksum(bytes));
        }
        let mut bytes = vec![0; buffer.len()];
        buffer.read(0, &mut bytes)?;
        Ok(figures::checksum(&bytes))
    }
}

/// A destination whose pages exist, so that no side pays for their first touch.
pub fn touched(len: usize) -> Vec<u8> {
    vec![0xA5; len]
}
