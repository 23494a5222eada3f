//! The comparison, as a table and as JSON, and the command to type.

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use serde::Serialize;
use serde_json::json;

use super::forecast::{Forecast, Limit, PROMPT_TOKENS, USUAL_CONTEXT};
use super::processor::Processor;
use crate::terminal;

/// About as fast as a person reads.
const READABLE_TOKENS_PER_SECOND: f64 = 5.0;
/// More bits for each weight than Q8_0 has give nothing that a person would notice.
const MAX_USEFUL_BITS: f64 = 9.0;

/// One model, or one quantisation of it.
#[derive(Default, Serialize)]
pub struct Row {
    pub name: String,
    pub bytes: Option<u64>,
    pub dense_bytes: Option<u64>,
    /// What is yet to be downloaded.
    pub missing_bytes: Option<u64>,
    pub fits_disk: Option<bool>,
    /// A forecast for each figure that is enough.
    pub sizes: Vec<Forecast>,
    /// Why it cannot be read, or why a figure is not enough.
    pub refusals: Vec<String>,
    #[serde(skip)]
    pub bits_per_weight: f64,
    #[serde(skip)]
    pub is_gguf: bool,
    #[serde(skip)]
    pub arguments: Vec<String>,
    #[serde(skip)]
    pub notes: Vec<String>,
}

pub struct Report {
    /// At least one has a forecast.
    pub rows: Vec<Row>,
    pub has_figure: bool,
    pub context: Option<u64>,
    pub has_trace: bool,
    pub config: Option<PathBuf>,
    /// Where the user wants downloads to go.
    pub given_folder: Option<PathBuf>,
    /// The folder whose disk was timed.
    pub folder: PathBuf,
    pub free_disk_bytes: Option<u64>,
    pub free_memory_bytes: Option<u64>,
    pub bytes_per_second: f64,
    pub processor: Processor,
    pub fetched_bytes: u64,
}

impl Report {
    /// The largest model that is fast enough, or else the fastest, at its best figure. Only those that the disk and the
    /// memory have room for count, and only those that llama.cpp runs, unless there are none.
    fn choice(&self) -> (&Row, &Forecast) {
        let rank = |&(row, forecast): &(&Row, &Forecast)| {
            let speed = forecast.tokens_per_second;
            let is_fast = speed >= READABLE_TOKENS_PER_SECOND;
            let is_compact = row.bits_per_weight <= MAX_USEFUL_BITS;
            let size = if is_fast { row.bytes.unwrap_or(0) } else { 0 };
            let has_room = (row.fits_disk != Some(false), !self.lacks_memory_for(forecast));
            // The bits of a positive number are in its order.
            (has_room, row.is_gguf, is_fast, is_fast && is_compact, size, speed.to_bits())
        };
        let all = self.rows.iter().flat_map(|row| row.sizes.iter().map(move |forecast| (row, forecast)));
        all.rev().max_by_key(rank).expect("some row has a forecast")
    }

    fn lacks_memory_for(&self, forecast: &Forecast) -> bool {
        self.free_memory_bytes.is_some_and(|free| forecast.memory_bytes > free)
    }

    /// `None` for a checkpoint that has no dense weights.
    fn command(&self) -> Option<String> {
        let (row, forecast) = self.choice();
        if row.arguments.is_empty() {
            return None;
        }
        let mut options = Vec::new();
        if self.has_figure {
            options.extend(["--memory".into(), as_typed(forecast.memory_bytes)]);
        }
        options
            .extend(self.config.iter().flat_map(|path| ["--config".into(), quoted(&path.to_string_lossy())]));
        let model = row.arguments.iter().map(|word| quoted(word));
        let is_download = row.missing_bytes == row.bytes;
        let cache = if row.is_gguf { "LLAMA_CACHE" } else { "HF_HUB_CACHE" };
        let folder = self.given_folder.iter().filter(|_| is_download);
        let mut words: Vec<String> =
            folder.map(|path| format!("{cache}={}", quoted(&path.to_string_lossy()))).collect();
        if row.is_gguf {
            words.push("understage llama".into());
            words.extend(options.into_iter().chain(["-- llama-server".into()]).chain(model));
            words.extend(self.context.map(|tokens| format!("-c {tokens}")));
        } else {
            words.push("python -m understage.transformers chat".into());
            words.extend(model.chain(options));
        }
        Some(words.join(" "))
    }

    fn assumption(&self) -> Option<&'static str> {
        (!self.has_trace)
            .then_some("experts are reused as in other models' real routing; --trace counts your own")
    }

    pub fn print_json(&self) -> Result<()> {
        let (chosen, _) = self.choice();
        terminal::print(json!({
            "sizes": chosen.sizes,
            "dense_bytes": chosen.dense_bytes,
            "chosen": chosen.name,
            "command": self.command(),
            "quantisations": self.rows,
            "assumption": self.assumption(),
            "bytes_per_second": self.bytes_per_second,
            "processor": self.processor,
            "free_disk_bytes": self.free_disk_bytes,
            "fetched_bytes": self.fetched_bytes,
        }))
    }

    pub fn print(&self) -> Result<()> {
        self.print_table()?;
        let (row, forecast) = self.choice();
        let mut lines = vec![String::new()];
        for row in &self.rows {
            lines.extend(row.refusals.iter().map(|refusal| format!("{}: {refusal}", row.name)));
        }
        let free = self.free_disk_bytes.map(|bytes| format!(" has {} free, and", ByteSize(bytes)));
        let rate = ByteSize(self.bytes_per_second as u64);
        lines.push(format!(
            "The disk of {}{} reads experts at {rate}/s.",
            self.folder.display(),
            free.unwrap_or_default()
        ));
        lines.extend(row.notes.iter().cloned());
        match self.free_memory_bytes {
            _ if !self.has_figure => {
                lines.push("That is the memory that is free now; --memory tries other figures.".into())
            }
            Some(free) if self.lacks_memory_for(forecast) => {
                lines.push(format!("Only {} of memory is free here now.", ByteSize(free)))
            }
            _ => {}
        }
        lines.push(match (forecast.tokens_per_second_range, self.context) {
            (Some(_), Some(tokens)) => format!("The figures are for llama.cpp on the processor, with a full context of {tokens} tokens."),
            (Some(_), None) => "The figures are for llama.cpp on the processor, while the context is short; --context counts a long one.".into(),
            _ if row.arguments.is_empty() => "It has no dense weights, so only the disk is counted. Computing takes time on top.".into(),
            _ => "Computing is counted at llama.cpp's speed. transformers is slower.".into(),
        });
        lines.extend(self.assumption().map(|assumption| format!("It assumes that {assumption}.")));
        if self.fetched_bytes > 0 {
            lines.push(format!("It fetched {} of headers.", ByteSize(self.fetched_bytes)));
        }
        lines.extend(self.command().map(|command| format!("\n{}\n\n    {command}", self.advice())));
        terminal::print(lines.join("\n"))
    }

    fn advice(&self) -> String {
        let (row, forecast) = self.choice();
        let mut sentences = Vec::new();
        if row.fits_disk == Some(false) {
            sentences.push("The disk has too little room; --dir tries another.".into());
        }
        if self.rows.len() > 1 {
            let why = if forecast.tokens_per_second >= READABLE_TOKENS_PER_SECOND {
                "the largest that is worth its size and keeps up with a reader"
            } else {
                "the fastest"
            };
            sentences.push(format!("{} is {why}.", row.name));
        }
        if forecast.fits_memory {
            let tokens = self.context.unwrap_or(USUAL_CONTEXT);
            let context =
                if row.is_gguf { format!(" with a context of {tokens} tokens") } else { String::new() };
            sentences.push(format!("It fits in memory{context}."));
        }
        sentences.push("To run it:".into());
        sentences.join(" ")
    }

    fn print_table(&self) -> Result<()> {
        let prompt = format!("{PROMPT_TOKENS}-token prompt");
        let headings =
            ["model", "size", "fits disk", "memory", "experts in memory", "tokens/s", "limited by", &prompt];
        let mut lines = vec![headings.map(String::from).to_vec()];
        for row in &self.rows {
            let fits_disk = match row.fits_disk {
                _ if row.missing_bytes == Some(0) => "is here",
                Some(true) => "yes",
                Some(false) => "no",
                None => "-",
            };
            let size = row.bytes.map_or("-".into(), |bytes| ByteSize(bytes).to_string());
            let start = [row.name.replace('\n', " "), size, fits_disk.into()];
            lines.extend(row.sizes.iter().map(|forecast| [&start[..], &cells(forecast)].concat()));
            if row.sizes.is_empty() {
                lines.push([&start[..], &["see below".into()]].concat());
            }
        }
        let width = |column: usize| {
            lines.iter().filter_map(|line| Some(line.get(column)?.chars().count())).max().unwrap_or(0)
        };
        for line in &lines {
            let pad = |(column, cell): (usize, &String)| match column {
                0 => format!("{cell:<0$}", width(0)),
                _ => format!("  {cell:>0$}", width(column)),
            };
            terminal::print(line.iter().enumerate().map(pad).collect::<String>())?;
        }
        Ok(())
    }
}

fn cells(forecast: &Forecast) -> [String; 5] {
    let speed = match forecast.tokens_per_second_range {
        // Rounding inwards keeps the range from growing.
        Some([low, high]) => format!("{} to {}", two_digits(low, f64::ceil), two_digits(high, f64::floor)),
        None if forecast.tokens_per_second.is_finite() => {
            format!("up to {}", two_digits(forecast.tokens_per_second, f64::round))
        }
        None => "no limit".into(),
    };
    [
        ByteSize(forecast.memory_bytes).to_string(),
        if forecast.fits_memory { "all: it fits".into() } else { format!("{}%", forecast.slots.percent()) },
        speed,
        if forecast.limit == Limit::Disk { "disk" } else { "processor" }.into(),
        forecast
            .prompt_seconds
            .map_or("-".into(), |seconds| format!("{} s", two_digits(seconds, f64::round))),
    ]
}

fn two_digits(value: f64, round: fn(f64) -> f64) -> String {
    let exponent = value.max(1e-6).log10().floor() - 1.0;
    let unit = 10f64.powf(exponent);
    format!("{:.1$}", round(value / unit) * unit, -exponent.min(0.0) as usize)
}

/// A size in the largest unit that keeps it exact.
fn as_typed(bytes: u64) -> String {
    let units = [(1 << 30, "GiB"), (1_000_000_000, "GB"), (1 << 20, "MiB"), (1_000_000, "MB")];
    let (size, unit) = units.into_iter().find(|(size, _)| bytes.is_multiple_of(*size)).unwrap_or((1, ""));
    format!("{}{unit}", bytes / size)
}

/// A word that a shell takes as it is. File names come from strangers.
fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:".contains(c);
    if word.chars().all(is_plain) { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
