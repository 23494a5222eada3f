//! What the checks share: small checkpoints, the stand-in for an application, and ways to compare.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::Options;
use super::stand_in::StandIn;
use crate::hash::constants::split_mix;
use crate::tooling::oracle::Oracle;
use crate::tooling::synth::{Blueprint, DeepSeek, Qwen};
use crate::{
    Backend, Checkpoint, Config, Device, DirectIo, Dtype, Engine, ErrorKind, ExpertConfig, OpenOptions,
    Sequence,
};

/// What a destination holds before anything is delivered.
pub(super) const UNWRITTEN: u8 = 0xEE;
/// Each byte of a gate's step that failed.
pub(super) const FAILED: u8 = 0xFF;

pub(super) struct Model {
    pub checkpoint: Checkpoint,
    pub oracle: Oracle,
}

pub(super) struct Rig {
    pub device: Device,
    /// The application's CUDA side, if the device is a GPU.
    pub app: Option<StandIn>,
    pub qwen: Model,
    pub deepseek: Model,
    pub warnings: RefCell<Vec<String>>,
    folder: PathBuf,
    is_quick: bool,
    direct: DirectIo,
    /// How many random numbers have been drawn.
    draws: Cell<u64>,
}

impl Model {
    pub fn new(checkpoint: Checkpoint) -> Result<Self> {
        Ok(Self { oracle: Oracle::open(&checkpoint)?, checkpoint })
    }

    fn write(blueprint: &Blueprint, path: &Path) -> Result<Self> {
        blueprint
            .write(path, false, &mut |_| true)
            .with_context(|| format!("cannot write {}", path.display()))?;
        Self::new(Checkpoint::open(path)?)
    }

    pub fn vocab_size(&self) -> u32 {
        self.checkpoint.tables()[0].vocab_size()
    }

    /// Every table's BF16 rows.
    pub fn rows(&self, history: &[u32], tokens: &[u32]) -> Result<Vec<u8>> {
        Ok(self.oracle.gather(&Sequence::new(history, tokens), Dtype::Bf16)?)
    }

    /// The length of one token's BF16 rows, over all tables.
    pub fn line_bytes(&self) -> usize {
        self.checkpoint.tables().iter().map(|table| table.heads() * table.row_bytes(Dtype::Bf16)).sum()
    }
}

impl Rig {
    pub fn new(Options { device, folder, quick }: &Options) -> Result<Self> {
        let app = device.cuda_ordinal().map(StandIn::new).transpose()?;
        let qwen = Qwen { table_bytes: Some(16 << 20), bf16: false, seed: 1 }.blueprint()?;
        let mut rig = Self {
            device: *device,
            app,
            qwen: Model::write(&qwen, &folder.join("qwen"))?,
            deepseek: Model::write(&DeepSeek::small().blueprint(), &folder.join("deepseek.gguf"))?,
            warnings: RefCell::default(),
            folder: folder.clone(),
            is_quick: *quick,
            direct: DirectIo::Required,
            draws: Cell::new(0),
        };
        let probe = Engine::open(&rig.qwen.checkpoint, &Config { device: Device::Host, ..rig.config() });
        if probe.is_err_and(|refusal| refusal.kind() == ErrorKind::DirectIo) {
            rig.direct = DirectIo::Off;
            rig.warn("this file system has no direct I/O, so reads are buffered; choose another with --dir");
        }
        Ok(rig)
    }

    pub fn warn(&self, warning: &str) {
        let mut warnings = self.warnings.borrow_mut();
        if !warnings.iter().any(|known| known == warning) {
            warnings.push(warning.into());
        }
    }

    pub fn app(&self) -> Result<&StandIn> {
        self.app.as_ref().context("this check needs a GPU")
    }

    /// How many rounds to run: `full`, or a tenth of that in a quick run.
    pub fn rounds(&self, full: usize) -> usize {
        if self.is_quick { full.div_ceil(10) } else { full }
    }

    /// Batches are small, so that a prefill spans several.
    pub fn config(&self) -> Config {
        let mut config = Config { device: self.device, ..Config::default() };
        config.io.direct = self.direct;
        config.rows.batch_tokens = 64;
        config.rows.decode_tokens = 16;
        config.rows.cache_mib = Some(4);
        config
    }

    pub fn pinned_config(&self) -> Config {
        let mut config = Config { backend: Backend::Pinned, ..self.config() };
        config.rows.cache_mib = None;
        // The limit on locked memory is often below even these tables.
        config.memory.lock = false;
        config
    }

    pub fn expert_config(&self, slots: usize) -> Config {
        Config {
            experts: Some(ExpertConfig { slots: Some(slots), ..ExpertConfig::default() }),
            ..self.config()
        }
    }

    /// Opens an engine, in the stand-in's context if there is one.
    pub fn open(&self, model: &Model, config: &Config) -> Result<Engine> {
        self.open_with(model, config, self.app.as_ref().map_or_else(OpenOptions::new, StandIn::open_options))
    }

    pub fn open_with(&self, model: &Model, config: &Config, options: OpenOptions<'_>) -> Result<Engine> {
        let engine = Engine::open_with(&model.checkpoint, config, options)?;
        for warning in &engine.info().warnings {
            self.warn(warning);
        }
        Ok(engine)
    }

    fn draw(&self) -> u64 {
        split_mix(5, self.draws.replace(self.draws.get() + 1))
    }

    /// A random number below `limit`. Every run draws the same numbers.
    pub fn below(&self, limit: usize) -> usize {
        (self.draw() % limit as u64) as usize
    }

    /// Random tokens. About half are among the first three ids, so that n-grams repeat.
    pub fn tokens(&self, model: &Model, count: usize) -> Vec<u32> {
        let token = |_| {
            let limit = if self.below(2) == 0 { 3 } else { model.vocab_size() as usize };
            self.below(limit) as u32
        };
        (0..count).map(token).collect()
    }

    pub fn bytes(&self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len.next_multiple_of(8)];
        for word in bytes.as_chunks_mut().0 {
            *word = self.draw().to_le_bytes();
        }
        bytes.truncate(len);
        bytes
    }

    pub fn write_file(&self, name: &str, pieces: impl IntoIterator<Item = Vec<u8>>) -> Result<PathBuf> {
        let path = self.folder.join(name);
        let written = File::create_new(&path).and_then(|mut file| {
            pieces.into_iter().try_for_each(|piece| file.write_all(&piece))?;
            file.sync_data()
        });
        written.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    /// Writes a model with one invalid row, which starts with FP8's NaN code. It is the first row that
    /// `token`, with no history, reads from the last table.
    pub fn damaged(&self, name: &str, token: u32) -> Result<Model> {
        use std::os::unix::fs::FileExt;
        let path = self.folder.join(name);
        let small = DeepSeek { table_bytes: Some(4 << 20), ..DeepSeek::small() };
        let intact = Model::write(&small.blueprint(), &path)?;
        let table = intact.checkpoint.tables().last().context("the model has no table")?;
        let (_, offset) = table.planes[0].locate(table.row_ids(&Sequence::new(&[], &[token]))?[0]);
        File::options().write(true).open(&path)?.write_all_at(&[0x7F], offset)?;
        Model::new(Checkpoint::open(&path)?)
    }
}

pub(super) fn compare(served: &[u8], expected: &[u8], what: impl std::fmt::Display) -> Result<()> {
    if served == expected {
        return Ok(());
    }
    match served.iter().zip(expected).position(|(served, expected)| served != expected) {
        Some(at) => bail!("{what}: byte {at} is {:#04x}, expected {:#04x}", served[at], expected[at]),
        None => bail!("{what}: there are {} bytes, expected {}", served.len(), expected.len()),
    }
}

/// Checks that `outcome` is an error of the `expected` kind, or a success if that is `None`.
pub(super) fn expect<T>(outcome: crate::Result<T>, expected: Option<ErrorKind>, what: &str) -> Result<()> {
    let describe =
        |kind: Option<ErrorKind>| kind.map_or("success".into(), |kind| format!("an error of kind {kind:?}"));
    let error = outcome.err();
    let found = error.as_ref().map(crate::Error::kind);
    let message = error.map(|error| format!(" ({error})"));
    ensure!(
        found == expected,
        "{what} gave {}{}, expected {}",
        describe(found),
        message.unwrap_or_default(),
        describe(expected)
    );
    Ok(())
}
