//! `understage bench`: the engine against the disk's limit and against other ways of reading, or a
//! llama-server with and without it.

mod compare;
mod figures;
mod limit;
mod llama;
mod micro;
mod mixed;
mod report;
mod scale;
mod subject;
mod targets;
mod texts;

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use clap::{ValueEnum, value_parser};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{serving, terminal};
use subject::{Subject, TableFolder};
use texts::TEXT_TOKENS;
use understage::unstable::sys::command::machine;

const DETAILS: &str = "\
The rest of this is about tables, and not llama-server.

Each run starts cold, with a fresh engine and the files dropped from the page cache. The engine and
the baselines take turns of 512 tokens, or one request, because a drive's speed drifts. A request is
timed from its tokens to its last byte. The baselines are this project's own, use the engine's hash
and decoders, and must give its checksums. A default run is a short prefix of each text, which
understates the cache. Engram gets a cache of 1 GiB unless the settings limit memory.

--json prints these, and leaves out what was not measured:

- machine, rounds, and notes on what was left out or is unfit to compare.
- families, each with family, table_bytes, rows_per_token, engine, budget_bytes, cache_bytes, and
  the next six keys.
- runs: workload, text, request_tokens, sides, speedup, p50_speedup and p99_speedup. A side has
  tokens, tokens_per_second, p50_us, p99_us and reads. Among the speedups, best is the smallest.
- means: for each workload, the geometric mean of speedup over prose and code.
- limit: tokens, rows_per_second, reads_per_second, loop_reads_per_second, depth, read_bytes,
  fio_reads_per_second and ratio.
- mixed: text, p99_ratio, prefill_ratio, decode, decode_alone, prefill and prefill_alone.
- cached: a side, with disk_read_p50_us and ratio.
- scale: cache_bytes, and tokens and table, each with time_ratio, rss_ratio, from and to. Those have
  tokens, table_bytes, us_per_read and rss_bytes.
- fp8, each with codec, rows, decode_bytes_per_second, memcpy_bytes_per_second and ratio.
- targets, each with name, value, at_least, at_most and met. They are set for --full and tables of 4
  GB or more, and a miss does not change the exit status.";

#[derive(clap::Args)]
#[command(after_long_help = DETAILS)]
pub struct Arguments {
    /// A Hugging Face folder or a GGUF file [default: write tables of both families]
    #[arg(conflicts_with_all = ["dir", "size", "keep", "family"])]
    checkpoint: Option<PathBuf>,
    /// Where to write the tables, on the drive to measure [default: the temporary folder]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// About how large each family's tables are
    #[arg(long, default_value = "4GiB", value_parser = table_size)]
    size: u64,
    /// Leave the tables in --dir, and use those that are there
    #[arg(long, requires = "dir")]
    keep: bool,
    /// Only these families
    #[arg(long, value_delimiter = ',')]
    family: Vec<Family>,
    /// Only these workloads
    #[arg(long, value_delimiter = ',')]
    workload: Vec<Workload>,
    /// Only these texts
    #[arg(long, value_delimiter = ',')]
    text: Vec<Text>,
    /// Only these baselines, or none
    #[arg(long, value_delimiter = ',')]
    baseline: Vec<BaselineKind>,
    /// Tokens of each text [default: a few thousand]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(32..=TEXT_TOKENS as i64))]
    tokens: Option<u32>,
    /// All 131,072 tokens of each text
    #[arg(long, conflicts_with = "tokens")]
    full: bool,
    /// Measure everything this many times, and report medians
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// Run fio too, and take the better figure as the disk's limit
    #[arg(long)]
    fio: bool,
    // It must come before `serving`, which takes its values out of clap's matches.
    #[command(flatten)]
    launcher_flags: llama::LauncherFlags,
    #[command(flatten)]
    serving: serving::Options,
    #[command(flatten)]
    llama: llama::Arguments,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Family {
    Qwen,
    #[value(alias = "deepseek")]
    Engram,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Workload {
    /// Prefill of tokens that never repeat, against the disk's raw limit
    Limit,
    /// 2,048 tokens a request
    Prefill,
    /// One token a request
    Decode,
    /// One token each of 32 sequences a request
    Batch,
    /// A decode token every 5 ms during a continuous prefill
    Mixed,
    /// A cached token in the inline pipeline, against one disk read
    Cached,
    /// Ten times the tokens, and ten times the table
    Scale,
    /// FP8 to BF16, against memcpy
    Fp8,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Text {
    Prose,
    Code,
    /// Tokens whose n-grams never repeat
    Unique,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum BaselineKind {
    /// FreeToken's method: dedupe in each request, io_uring at depth 64, 4 KiB direct reads
    Freetoken,
    /// MADV_RANDOM, with the page cache held to the engine's budget
    Mmap,
    /// Serial direct reads
    Pread,
    /// The engine alone
    None,
}

/// A value's name on the command line.
fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().to_owned()
}

/// The values that a flag lists, or all if it lists none.
fn chosen<T: ValueEnum + PartialEq + Copy>(listed: &[T]) -> Vec<T> {
    T::value_variants().iter().copied().filter(|value| listed.is_empty() || listed.contains(value)).collect()
}

fn table_size(text: &str) -> Result<u64, &'static str> {
    let size =
        text.parse::<ByteSize>().ok().filter(|size| (ByteSize::mib(1)..=ByteSize::gib(256)).contains(size));
    size.map(|size| size.0).ok_or("expected a size from 1MiB to 256GiB, such as 4GiB")
}

impl Arguments {
    /// `None` leaves the length to each workload.
    fn tokens(&self) -> Option<usize> {
        if self.full { Some(TEXT_TOKENS) } else { self.tokens.map(|tokens| tokens as usize) }
    }

    /// Runs `round` once for each of `--rounds`, and returns the median of each figure.
    fn measure(&self, what: &str, mut round: impl FnMut() -> Result<Value>) -> Result<Value> {
        terminal::note(format_args!("measuring {what}"));
        let rounds = (0..self.rounds).map(|_| round()).collect::<Result<Vec<_>>>()?;
        Ok(figures::medians(&rounds.iter().collect::<Vec<_>>()))
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    terminal::defer_interrupts()?;
    let serving = &arguments.serving;
    if !arguments.llama.server.is_empty() {
        return llama::run(&arguments.llama, &arguments.launcher_flags, serving, arguments.rounds);
    }
    let result = serving.traced(&serving.inputs(&arguments.checkpoint), || measure_all(arguments))?;
    terminal::print(if serving.json { result.to_string() } else { report::render(&result) })
}

fn measure_all(arguments: &Arguments) -> Result<Value> {
    let config = arguments.serving.config(Default::default())?;
    let workloads = chosen(&arguments.workload);
    if arguments.fio {
        limit::check_fio()?;
    }
    let mut families = Vec::new();
    let mut notes = Vec::new();
    if cfg!(debug_assertions) {
        notes.push("this is not a release build, so the figures say little".to_owned());
    }
    if arguments.serving.profile.is_some() {
        notes.push("--profile slows the engine, and not the baselines".to_owned());
    }
    if let Some(path) = &arguments.checkpoint {
        families.push(measure(arguments, &Subject::open(path, &config, &mut notes)?, None, &mut notes)?);
    } else if workloads != [Workload::Fp8] {
        for family in chosen(&arguments.family) {
            let folder = TableFolder::new(arguments)?;
            let subject = Subject::open(&folder.table(family, arguments.size)?, &config, &mut notes)?;
            let tenth = workloads.contains(&Workload::Scale).then(|| {
                Subject::open(&folder.table(family, arguments.size / 10)?, &config, &mut Vec::new())
            });
            families.push(measure(arguments, &subject, tenth.transpose()?.as_ref(), &mut notes)?);
        }
    }
    let mut result =
        json!({ "machine": describe_machine(), "rounds": arguments.rounds, "families": families });
    if workloads.contains(&Workload::Fp8) {
        result["fp8"] = arguments.measure("fp8", || micro::fp8(config.rows.decoder))?;
    }
    result["targets"] = targets::judge(&result).into();
    result["notes"] = notes.into();
    Ok(result)
}

/// Runs the chosen workloads on one family. `tenth` has tables of a tenth of the size.
fn measure(
    arguments: &Arguments,
    subject: &Subject,
    tenth: Option<&Subject>,
    notes: &mut Vec<String>,
) -> Result<Value> {
    let family = name(subject.family);
    let asked = arguments.tokens();
    let mut result = subject.describe()?;
    let mut leave_out = |what: &str, why: &str| {
        let note = format!("{family}: left out {what}, because {why}");
        if !notes.contains(&note) {
            notes.push(note);
        }
    };
    let mut runs = Vec::new();
    let mut mixed = Vec::new();
    for workload in chosen(&arguments.workload) {
        let key = name(workload);
        let label = format!("{family} {}", name(workload));
        if let Some(why) = subject.obstacle_to(workload) {
            leave_out(&format!("the workload {key}"), &why);
            continue;
        }
        let texts = chosen(&arguments.text).into_iter().map(|text| (text, format!("{label} {}", name(text))));
        match workload {
            Workload::Prefill | Workload::Decode | Workload::Batch => {
                let mut baselines = Vec::new();
                for baseline in chosen(&arguments.baseline) {
                    match subject.obstacle_to_baseline(baseline) {
                        Some(why) => leave_out(&format!("the baseline {}", name(baseline)), &why),
                        None => baselines.push(baseline),
                    }
                }
                for (text, label) in texts {
                    runs.push(
                        arguments.measure(&label, || {
                            compare::run(arguments, subject, workload, text, &baselines)
                        })?,
                    );
                }
            }
            Workload::Mixed => {
                for (text, label) in texts {
                    mixed.push(arguments.measure(&label, || mixed::run(subject, text, asked))?);
                }
            }
            Workload::Limit => {
                result[key] = arguments.measure(&label, || limit::run(subject, asked, arguments.fio))?
            }
            Workload::Cached => result[key] = arguments.measure(&label, || micro::cached(subject, asked))?,
            Workload::Scale => {
                if tenth.is_none() {
                    leave_out("ten times the table", "a checkpoint has only one size");
                }
                result[key] = arguments.measure(&label, || scale::run(subject, tenth, asked))?;
            }
            Workload::Fp8 => {}
        }
    }
    result["means"] = compare::geometric_means(&runs);
    result["runs"] = runs.into();
    result["mixed"] = mixed.into();
    Ok(result)
}

fn describe_machine() -> Value {
    let cores = std::thread::available_parallelism().ok();
    json!({ "processor": machine::processor(), "cores": cores, "kernel": machine::kernel() })
}
