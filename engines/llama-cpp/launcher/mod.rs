//! `understage llama`: runs a llama.cpp program with the plug-in.

mod flags;

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf, absolute};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use serde::Deserialize;
use understage::unstable::sys::command::child;
use understage::unstable::sys::report_file::ReportFile;
use understage::unstable::{Overrides, Source};

use crate::output::Output;
use crate::terminal;

const PLUGIN: &str = "libunderstage_ggml.so";

#[derive(clap::Args)]
pub struct Arguments {
    /// The memory for the whole program, such as 8GiB; by default, what is free
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// A deployment's TOML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Write the statistics there when the program ends, as one JSON object
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
    /// The program and its arguments, such as `llama-server -m model.gguf`
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// What the plug-in writes when it is loaded, and keeps up to date.
#[derive(Deserialize)]
struct Report {
    stats: serde_json::Value,
    refusal: Option<String>,
    has_served: bool,
}

impl Report {
    fn read(file: &ReportFile) -> Option<Self> {
        serde_json::from_str(&file.read_line()?).ok()
    }

    /// Why the program cannot work at all, if so. A server would stay up, and fail every request.
    fn fatal_refusal(&self) -> Option<&str> {
        self.refusal.as_deref().filter(|_| !self.has_served)
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let status = launch(arguments)?;
    child::exit_like(status)
}

fn launch(arguments: &Arguments) -> Result<ExitStatus> {
    let (program, program_arguments) = arguments.command.split_first().context("no program is given")?;
    let mut command = Command::new(program);
    command.args(program_arguments).env("GGML_BACKEND_PATH", find_plugin()?);
    command.envs(flags::environment_for(program_arguments)?);
    if let Some(path) = &arguments.config {
        let source = Source::read(Some(path))?;
        source.load(&Overrides::default())?;
        let path = absolute(source.path.as_ref().unwrap_or(path))?;
        command.env("UNDERSTAGE_CONFIG", path).env("UNDERSTAGE_CONFIG_TEXT", source.text);
    }
    command.envs(arguments.memory.map(|size| ("UNDERSTAGE_MEMORY", size.0.to_string())));
    let (report_file, report_path) =
        ReportFile::new().context("cannot make a file for the plug-in's report")?;
    command.env("UNDERSTAGE_REPORT", &report_path);
    let inputs: Vec<&Path> =
        program_arguments.iter().map(Path::new).chain(arguments.config.as_deref()).collect();
    let stats = arguments.stats.as_deref().map(|path| Output::create(path, &inputs)).transpose()?;

    let name = program.to_string_lossy();
    let must_stop = || Report::read(&report_file).is_some_and(|report| report.fatal_refusal().is_some());
    let status = child::run(&mut command, must_stop).with_context(|| format!("cannot run {name}"))?;
    let Some(report) = Report::read(&report_file) else {
        let message = format!(
            "{name} did not load the plug-in, so nothing was served; expected a llama.cpp program with shared libraries"
        );
        ensure!(!status.success(), message);
        terminal::complain("error", message);
        return Ok(status);
    };
    if let Some(refusal) = report.fatal_refusal() {
        bail!("{refusal}");
    }
    if let Some(mut stats) = stats {
        stats.write(format!("{}\n", report.stats).as_bytes())?;
        stats.commit()?;
    }
    Ok(status)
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
