//! `understage estimate`: whether a model will run here and how fast, before it is downloaded.

mod disk;
mod forecast;
mod processor;
mod report;
mod source;
mod work;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use disk::Disk;
use forecast::{Question, Sizing};
use processor::Processor;
use report::{Report, Row};
use source::{Client, Contents, Model};
use understage::unstable::sys::command::machine::free_disk_bytes;
use understage::unstable::{Application, Footprint, Overrides, Source, hub_layout};
use work::Work;

use crate::input::{self, Trace};
use crate::{replay, serving, terminal};

#[derive(clap::Args)]
pub struct Arguments {
    /// A Hugging Face id such as owner/name or owner/name:Q4_K_M, a URL, a folder, or a GGUF file or its start
    model: PathBuf,
    /// The memory figure, such as 8GiB; give several to compare them [default: what is free]
    #[arg(long, value_name = "SIZE[,SIZE...]", value_parser = figures)]
    memory: Vec<Figures>,
    /// Count a full context of so many tokens
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 32))]
    context: Option<u64>,
    /// Where the model would be downloaded to [default: the Hugging Face cache]
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    /// Compare all that the hub has, even if some of it is in the cache
    #[arg(long)]
    all: bool,
    /// Count the misses of this routing, as `experts.record` writes it
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// A deployment's TOML file, for its other settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone)]
struct Figures(Vec<ByteSize>);

fn figures(text: &str) -> Result<Figures, String> {
    let figure = |item: &str| match item.trim() {
        // It is the start of a number such as 1,5GB or 1,500MiB.
        item if text.contains(',') && item.parse::<u16>().is_ok() => {
            Err(format!("`{item}` has no unit; a comma parts two sizes, so write 1.5GB or 1500MB"))
        }
        item => item.parse().map_err(|_| format!("`{item}` is no size; expected one like 8GiB")),
    };
    text.split(',').map(figure).collect::<Result<_, _>>().map(Figures)
}

/// A model that has been read, and planned for each figure that is enough.
struct Subject {
    row: Row,
    folder: Option<PathBuf>,
    plans: Option<(Contents, Vec<Sizing>)>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let settings = Source::read(arguments.config.as_deref())?;
    let config = settings.load(&Overrides::default())?;
    let question = Question {
        settings: &settings,
        memory: None,
        context: arguments.context,
        machine: Footprint::measure(),
    };
    let figures: Vec<_> = arguments.memory.iter().flat_map(|figures| &figures.0).copied().map(Some).collect();
    let figures = if figures.is_empty() { vec![None] } else { figures };

    terminal::defer_interrupts()?;
    let client = Client::default();
    let models = source::find(&client, &arguments.model, arguments.all)?;
    let mut subjects: Vec<Subject> =
        models.into_iter().map(|model| plan(model, question, &figures)).collect();
    subjects.sort_by_key(|subject| subject.row.bytes.unwrap_or(u64::MAX));
    let refusal = || {
        anyhow!(subjects.iter().flat_map(|subject| &subject.row.refusals).next().cloned().unwrap_or_default())
    };
    let runs = subjects.iter().find_map(|subject| {
        let (contents, sizings) = subject.plans.as_ref()?;
        Some((subject, contents, sizings.first()?))
    });
    let (first, contents, sizing) =
        runs.filter(|_| subjects.len() > 1 || subjects[0].row.refusals.is_empty()).ok_or_else(refusal)?;

    let banks = contents.checkpoint.expert_banks();
    let read_trace = |path| input::read(path, |text| replay::trace_for(banks, text));
    let trace = arguments.trace.as_deref().map(read_trace).transpose()?;
    let folder = destination(arguments.dir.as_deref().or(first.folder.as_deref()), first.row.is_gguf)?;
    let bank = banks.iter().find(|bank| sizing.serves(bank)).context("experts.layers serves no layer")?;
    let own = Some(&contents.checkpoint).filter(|_| contents.sketch.is_none() && arguments.dir.is_none());
    let disk = Disk::measure(own, bank, &folder, &config)?;
    let processor = Processor::measure();

    let free_disk_bytes = free_disk_bytes(&folder);
    let finish = |subject: Subject| subject.finish(trace.as_ref(), (&disk, &processor), free_disk_bytes);
    let report = Report {
        rows: subjects.into_iter().map(finish).collect::<Result<_>>()?,
        has_figure: figures[0].or(config.memory.total.map(ByteSize)).is_some(),
        context: arguments.context,
        has_trace: trace.is_some(),
        config: arguments.config.clone(),
        given_folder: arguments.dir.clone(),
        folder,
        free_disk_bytes,
        free_memory_bytes: question.machine.free_bytes,
        bytes_per_second: disk.bytes_per_second,
        processor,
        fetched_bytes: client.fetched_bytes(),
    };
    terminal::check_interrupt()?;
    if arguments.json { report.print_json() } else { report.print() }
}

fn plan(model: Model, question: Question<'_>, figures: &[Option<ByteSize>]) -> Subject {
    let Model { name, arguments, is_gguf, folder, contents } = model;
    let mut row = Row { name, is_gguf, ..Row::default() };
    let with_experts = contents.and_then(|contents| {
        let checkpoint = &contents.checkpoint;
        ensure!(
            !checkpoint.expert_banks().is_empty(),
            "{} has no routed experts{}",
            row.name,
            serving::notes(checkpoint)
        );
        Ok(contents)
    });
    let contents = match with_experts {
        Ok(contents) => contents,
        Err(error) => {
            row.refusals.push(format!("{error:#}"));
            return Subject { row, folder, plans: None };
        }
    };

    let checkpoint = &contents.checkpoint;
    let mut sizings = Vec::new();
    for &memory in figures {
        match Sizing::new(&contents, Question { memory, ..question }) {
            Ok(sizing) => sizings.push(sizing),
            Err(error) => row.refusals.push(format!("{error:#}")),
        }
    }
    row.notes.extend(contents.note.clone());
    if matches!(Application::typical(checkpoint), Application::Process(_)) {
        row.arguments = arguments;
        let division = sizings
            .last()
            .map(|sizing| format!("The memory is for the whole process: {}.", sizing.planned.budget));
        row.notes.extend(division);
    }
    let weights: f64 = contents
        .tensors
        .iter()
        .map(|tensor| tensor.dims.iter().map(|&dim| dim as f64).product::<f64>())
        .sum();
    row.bits_per_weight = 8.0 * contents.bytes as f64 / weights;
    row.bytes = Some(contents.bytes);
    row.missing_bytes = Some(contents.missing_bytes);
    row.dense_bytes = Some(checkpoint.dense_bytes());
    Subject { row, folder, plans: Some((contents, sizings)) }
}

impl Subject {
    fn finish(
        mut self,
        trace: Option<&Trace>,
        machine: (&Disk, &Processor),
        free_disk_bytes: Option<u64>,
    ) -> Result<Row> {
        let Some((contents, sizings)) = &self.plans else { return Ok(self.row) };
        if let Some(trace) = trace {
            replay::check_trace(contents.checkpoint.expert_banks(), trace).context(self.row.name.clone())?;
        }
        let work = Work::of(contents, trace.map_or(1, |trace| trace.header.top_k as u32));
        let forecasts =
            sizings.iter().map(|sizing| sizing.forecast(&contents.checkpoint, &work, trace, machine));
        self.row.sizes = forecasts.collect::<Result<_>>().context(self.row.name.clone())?;
        self.row.fits_disk = free_disk_bytes.map(|free| contents.missing_bytes <= free);
        Ok(self.row)
    }
}

/// The folder that the model is in or would go to, or the nearest above it that exists.
fn destination(known: Option<&Path>, is_gguf: bool) -> Result<PathBuf> {
    let llama_cache = std::env::var_os("LLAMA_CACHE").filter(|path| is_gguf && !path.is_empty());
    let folder = known.map(PathBuf::from).or(llama_cache.map(PathBuf::from)).or_else(hub_layout::cache);
    let folder = std::path::absolute(folder.context("there is no cache to download to; give --dir")?)?;
    Ok(folder.ancestors().find(|above| above.is_dir()).unwrap_or(&folder).into())
}
