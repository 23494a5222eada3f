//! `understage gather`: the rows of one sequence, a chunk at a time.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use serde_json::json;
use understage::unstable::Overrides;
use understage::{Backend, Buffer, Checkpoint, Dtype, Engine, Gather, Sequence, Table};

use crate::model::Model;
use crate::output::Output;
use crate::timing::Timing;
use crate::{input, serving, terminal};

const DETAILS: &str = "\
The tokens are one sequence. They may be an object with input_ids, or with mask for a mask, and #
starts a comment. A .npy file gets float32, uint16 that holds BF16's bits, or uint8 for raw.

--json prints every statistic under its own name, and these:

- seconds, from the first submit to the last completion, and peak_rss_bytes, of the whole process.
- engine, with pipeline, device, backend, reader, direct_io, alignment, decoder, numa_node,
  host_bytes, cache_bytes, device_bytes, warnings and experts.
- stages, with --profile. Each actor has count, and mean_us, p50_us and p99_us of its wait and
  service.
- tokens, and p50_us and p99_us of one request.
- open_seconds, which includes the fill of a pinned table.";

#[derive(clap::Args)]
#[command(after_long_help = DETAILS)]
pub struct Arguments {
    #[command(flatten)]
    model: Model,
    /// Decimal ids separated by whitespace or commas, or a JSON list; plain or gzipped
    #[arg(long, value_name = "FILE")]
    tokens: PathBuf,
    /// For each token, 1 for text or 0 for masked
    #[arg(long, value_name = "FILE")]
    mask: Option<PathBuf>,
    /// Tokens in each request; 1 is decode
    #[arg(long, value_name = "N", default_value = "2048")]
    chunk: NonZeroUsize,
    /// The form of the values; raw is the stored bytes
    #[arg(long, default_value = "bf16")]
    dtype: DtypeName,
    /// Where the rows come from: disk, or pinned to read the tables into memory first
    #[arg(long, value_name = "NAME")]
    backend: Option<Backend>,
    /// Write [token][table][head][value], bare and little-endian, or for NumPy if it ends in .npy
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// A file that keeps each n-gram's rows together; it is made if need be, and learns from what is served
    #[arg(long, value_name = "FILE")]
    disk_cache: Option<PathBuf>,
    /// The most that this file may hold [default: what it was last given, or 4GiB]
    #[arg(long, value_name = "SIZE")]
    disk_cache_size: Option<ByteSize>,
    #[command(flatten)]
    serving: serving::Options,
}

impl Arguments {
    fn inputs(&self) -> Vec<&Path> {
        self.serving.inputs(
            [&self.model.checkpoint, &self.tokens]
                .into_iter()
                .chain(&self.model.table)
                .chain(&self.mask)
                .chain(&self.disk_cache),
        )
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DtypeName {
    Bf16,
    F32,
    Raw,
}

impl DtypeName {
    fn dtype(self) -> Dtype {
        match self {
            Self::Bf16 => Dtype::Bf16,
            Self::F32 => Dtype::F32,
            Self::Raw => Dtype::Raw,
        }
    }

    /// NumPy's name for the type, and the bytes in a value. NumPy has no BF16, so it gets the bits.
    fn numpy_type(self) -> (&'static str, usize) {
        match self {
            Self::Bf16 => ("<u2", 2),
            Self::F32 => ("<f4", 4),
            Self::Raw => ("|u1", 1),
        }
    }
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    // An output must not replace a file of the cache either.
    arguments.model.checkpoint = arguments.model.path()?;
    let Arguments { backend, disk_cache_size, .. } = arguments;
    let flags = Overrides {
        backend,
        disk_cache: arguments.disk_cache.take(),
        disk_cache_size,
        ..Overrides::default()
    };
    let config = serving::without_experts(&arguments.serving.config(flags)?);
    // No output may replace the disk cache, wherever it was named.
    arguments.disk_cache = config.rows.disk_cache.clone();
    let arguments = &arguments;
    let checkpoint = arguments.model.open()?;
    let Some(table) = checkpoint.tables().iter().find(|table| table.vocab_size() > 0) else {
        bail!(
            "{} has no n-gram table to gather from{}",
            arguments.model.checkpoint.display(),
            serving::notes(&checkpoint)
        );
    };
    let tokens = input::read(&arguments.tokens, |text| tokens_for(table, text))?;
    let mask = arguments
        .mask
        .as_deref()
        .map(|path| input::read(path, |text| mask_for(&tokens, text)))
        .transpose()?;

    let opening = Instant::now();
    let engine = serving::open(&checkpoint, &config)?;
    let open_seconds = opening.elapsed().as_secs_f64();
    let mut output = arguments
        .out
        .as_deref()
        .map(|path| create_output(path, arguments, &checkpoint, tokens.len()))
        .transpose()?;
    let text = Text { tokens: &tokens, mask: mask.as_deref() };
    let timing = arguments.serving.traced(&arguments.inputs(), || {
        let timing = drive(&engine, text, arguments.chunk.get(), arguments.dtype.dtype(), |_, rows, len| {
            output.as_mut().map_or(Ok(()), |output| output.write_buffer(rows, len))
        })?;
        // The disk cache's last writes belong in the figures.
        engine.join()?;
        Ok(timing)
    })?;
    if let Some(output) = output {
        output.commit()?;
    }

    let count = tokens.len();
    let seconds = timing.seconds;
    let p50 = timing.percentile_us(50);
    let p99 = timing.percentile_us(99);
    let stats = engine.stats();
    let figures = json!({
        "tokens": count,
        "seconds": seconds,
        "p50_us": p50,
        "p99_us": p99,
        "open_seconds": open_seconds,
    });
    let mut summary = format!(
        "{count} tokens in {seconds:.3} s; each request p50 {p50:.0} us, p99 {p99:.0} us; {} evictions",
        stats.row_evictions
    );
    if config.rows.disk_cache.is_some() {
        summary += &format!(
            "\nthe disk cache had {} bad records; {} written to it, {} n-grams dropped",
            stats.disk_cache_bad_records,
            ByteSize(stats.disk_cache_bytes_written),
            stats.disk_cache_dropped
        );
    }
    arguments.serving.report(&engine, figures, &summary)
}

/// Parses the tokens, and checks them all. The engine would refuse a bad one too, but only on reaching it.
fn tokens_for(table: &Table, text: &str) -> Result<Vec<u32>> {
    let tokens = input::tokens(text)?;
    let limit = table.vocab_size();
    if let Some(position) = tokens.iter().position(|&token| token >= limit) {
        bail!(
            "token {} at position {position} is outside the vocabulary, expected an id below {limit}",
            tokens[position]
        );
    }
    Ok(tokens)
}

fn mask_for(tokens: &[u32], text: &str) -> Result<Vec<bool>> {
    let mask = input::mask(text)?;
    ensure!(
        mask.len() == tokens.len(),
        "the mask has {} entries, expected {}, one for each token",
        mask.len(),
        tokens.len()
    );
    Ok(mask)
}

fn create_output(
    path: &Path,
    arguments: &Arguments,
    checkpoint: &Checkpoint,
    tokens: usize,
) -> Result<Output> {
    let mut output = Output::create(path, &arguments.inputs())?;
    if path.extension().is_some_and(|extension| extension == "npy") {
        let tables = checkpoint.tables();
        let dtype = arguments.dtype.dtype();
        let (descr, value_bytes) = arguments.dtype.numpy_type();
        let row_bytes = tables[0].row_bytes(dtype);
        ensure!(
            tables.iter().all(|table| table.width() == tables[0].width()),
            "the tables differ in width, so they do not form one NumPy array; write a file that does not end in .npy"
        );
        ensure!(
            tables.iter().all(|table| table.row_bytes(dtype) == row_bytes),
            "the tables' stored rows differ in size, so they do not form one NumPy array; use --dtype bf16 or f32"
        );
        output
            .write(&npy_header(descr, [tokens, tables.len(), tables[0].heads(), row_bytes / value_bytes]))?;
    }
    Ok(output)
}

/// One whole sequence.
#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub tokens: &'a [u32],
    pub mask: Option<&'a [bool]>,
}

impl<'a> Text<'a> {
    pub fn part(self, range: Range<usize>) -> Sequence<'a> {
        let sequence = Sequence::new(&self.tokens[..range.start], &self.tokens[range.clone()]);
        self.mask.map_or(sequence, |mask| sequence.mask(&mask[..range.end]))
    }
}

/// Gathers `chunk` tokens at a time. `consume` gets their range, the buffer, and
/// the length of their rows in it.
pub fn drive(
    engine: &Engine,
    text: Text<'_>,
    chunk: usize,
    dtype: Dtype,
    mut consume: impl FnMut(Range<usize>, &Buffer, usize) -> Result<()>,
) -> Result<Timing> {
    let count = text.tokens.len();
    let token_bytes: usize =
        engine.checkpoint().tables().iter().map(|table| table.heads() * table.row_bytes(dtype)).sum();
    let mut buffer = engine.buffer(chunk.min(count) * token_bytes)?;
    let bar = terminal::progress(count as u64, "tokens");
    let mut timing = Timing::default();
    for start in (0..count).step_by(chunk) {
        terminal::check_interrupt()?;
        let range = start..count.min(start.saturating_add(chunk));
        let sequence = [text.part(range.clone())];
        buffer = timing.time(|| engine.gather_into(&Gather::new(&sequence, dtype), buffer))?;
        consume(range.clone(), &buffer, range.len() * token_bytes)?;
        bar.inc(range.len() as u64);
    }
    Ok(timing)
}

/// The start of a NumPy file, version 1.0.
fn npy_header(descr: &str, shape: [usize; 4]) -> Vec<u8> {
    let [a, b, c, d] = shape;
    let fields = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({a}, {b}, {c}, {d}), }}");
    // Ten bytes come before the text and a newline after it, and the data starts on a multiple of 64.
    let width = (fields.len() + 11).next_multiple_of(64) - 11;
    let text = format!("{fields:width$}\n");
    [&b"\x93NUMPY\x01\x00"[..], &(text.len() as u16).to_le_bytes(), text.as_bytes()].concat()
}
