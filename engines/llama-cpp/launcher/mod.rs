//! `understage llama`: runs a llama.cpp program with the plug-in, which decides everything from inside it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf, absolute};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use serde::Deserialize;
use understage::Stats;
use understage::unstable::sys::board::{Board, path_for_others};
use understage::unstable::sys::command::child;
use understage::unstable::sys::linking::Executable;
use understage::unstable::sys::mapped_files::file_in_memory;
use understage::unstable::{Overrides, Source};

use crate::output::Output;
use crate::terminal;

const PLUGIN: &str = "libunderstage_ggml.so";

#[derive(clap::Args)]
pub struct Arguments {
    /// The memory for the whole program, such as 8GiB; by default, what is free
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Serve even a model that fits in memory
    #[arg(long)]
    always: bool,
    /// A copy of the model on another drive, or of some of its files, which shares the reads; may be repeated
    #[arg(long, value_name = "PATH")]
    mirror: Vec<PathBuf>,
    /// In generation, use an expert that is in memory in place of a nearly equal one that is not, which changes the
    /// answers: light, strong, or a number up to 0.1
    #[arg(long, value_name = "STRENGTH")]
    prefer_resident: Option<OsString>,
    /// A deployment's TOML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Write the statistics there when the program ends, as one JSON object
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
    /// Write a trace for Perfetto there when the program ends, of one model's reads, uploads and work on a GPU
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// The program and its arguments, such as `llama-server -m model.gguf`
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// What the plug-in writes in each process that has llama.cpp, and keeps up to date.
#[derive(Deserialize)]
struct Report {
    stats: Stats,
    refusal: Option<String>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let status = launch(arguments)?;
    child::exit_like(status)
}

fn launch(arguments: &Arguments) -> Result<ExitStatus> {
    let (program, program_arguments) = arguments.command.split_first().context("no program is given")?;
    let name = program.to_string_lossy();
    refuse_fully_static(program)?;
    let mut command = Command::new(program);
    command.args(program_arguments);
    let _plugin = child::preload(&mut command, &find_plugin()?).context("cannot open the plug-in")?;
    let source = Source::read(arguments.config.as_deref())?;
    let mut overrides = Overrides { mirror: arguments.mirror.clone(), ..Overrides::default() };
    if let Some(strength) = &arguments.prefer_resident {
        overrides.set("prefer_resident", strength)?;
        command.env("UNDERSTAGE_PREFER_RESIDENT", strength);
    }
    let config = source.load(&overrides)?;
    if let Some(path) = &source.path {
        command.env("UNDERSTAGE_CONFIG", absolute(path)?).env("UNDERSTAGE_CONFIG_TEXT", &source.text);
    }
    // A path may have any character, so each has a variable of its own.
    let mirror_variable = |number: usize| format!("UNDERSTAGE_MIRROR_{number}");
    for (number, path) in config.mirror.iter().enumerate() {
        path.metadata().with_context(|| format!("cannot open the mirror {}", path.display()))?;
        command.env(mirror_variable(number), absolute(path)?);
        command.env_remove(mirror_variable(number + 1));
    }
    command.envs(arguments.memory.map(|size| ("UNDERSTAGE_MEMORY", size.0.to_string())));
    command.envs(arguments.always.then_some(("UNDERSTAGE_ALWAYS", "1")));
    let (board, board_path) = Board::new().context("cannot make a file for the plug-in's reports")?;
    command.env("UNDERSTAGE_BOARD", board_path);
    let own_inputs = arguments.config.iter().chain(&config.mirror).map(PathBuf::as_path);
    let inputs: Vec<&Path> = program_arguments.iter().map(Path::new).chain(own_inputs).collect();
    let stats = arguments.stats.as_deref().map(|path| Output::create(path, &inputs)).transpose()?;
    let profile = arguments.profile.as_deref().map(|path| Output::create(path, &inputs)).transpose()?;
    let trace = profile.as_ref().map(|_| file_in_memory(b"")).transpose()?;
    if let Some((file, _)) = &trace {
        command.env("UNDERSTAGE_PROFILE", path_for_others(file)?);
    }

    let status = child::run(&mut command).with_context(|| format!("cannot run {name}"))?;
    let reports: Vec<Report> =
        board.lines().iter().filter_map(|line| serde_json::from_str(line).ok()).collect();
    if reports.is_empty() {
        let message = format!("{name} ran no llama.cpp that the plug-in could join, so nothing was served");
        ensure!(!status.success(), message);
        terminal::complain("error", message);
        return Ok(status);
    }
    // The program's own last words are about a model that it could not load.
    if let Some(refusal) = reports.iter().rev().find_map(|report| report.refusal.as_ref())
        && !status.success()
    {
        bail!("{refusal}");
    }
    if let Some(mut stats) = stats {
        let totals: Stats = reports.iter().map(|report| report.stats).sum();
        stats.write(format!("{}\n", serde_json::to_string(&totals)?).as_bytes())?;
        stats.commit()?;
    }
    if let Some((mut profile, (_file, path))) = profile.zip(trace) {
        profile.write(&std::fs::read(path)?)?;
        profile.commit()?;
    }
    Ok(status)
}

/// Such a server would run unserved, and nothing would say so until it ended.
fn refuse_fully_static(program: &OsStr) -> Result<()> {
    let folders =
        env::var_os("PATH").filter(|_| Path::new(program).components().count() == 1).unwrap_or_default();
    let path = env::split_paths(&folders).map(|folder| folder.join(program)).find(|path| path.is_file());
    let is_refused = |file: Executable| file.is_fully_static() && file.has_string(c"llama_init_from_model");
    ensure!(
        !path.and_then(|path| Executable::open(&path)).is_some_and(is_refused),
        "{} has even the C library linked in, so it cannot load the plug-in; build llama.cpp without -static, or \
         install conda-forge's",
        program.display()
    );
    Ok(())
}

fn find_plugin() -> Result<PathBuf> {
    let path = match env::var_os("UNDERSTAGE_PLUGIN") {
        Some(path) => absolute(path)?,
        None => env::current_exe()?.with_file_name(PLUGIN),
    };
    ensure!(
        path.is_file(),
        "there is no plug-in at {}; add it by running `bindings/ggml/install` in Understage's source folder",
        path.display()
    );
    Ok(path)
}
