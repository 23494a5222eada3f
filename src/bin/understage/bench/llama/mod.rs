//! `understage bench -- llama-server ...`: the user's own server, alone and behind `understage llama`.

mod check;
mod report;
mod server;
mod workload;

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, Args, FromArgMatches, value_parser};
use serde_json::{Value, json};
use understage::Stats;
use understage::unstable::sys::command::machine;

use super::describe_machine;
use super::figures::{medians, number};
use crate::{serving, terminal};
use check::{Prediction, Verdict};
use server::{Failure, Server};
use workload::{NEW_TOKENS, Workload};

/// The arguments of `bench` that are only for tables.
const FOR_TABLES: [&str; 14] = [
    "checkpoint",
    "dir",
    "size",
    "keep",
    "family",
    "workload",
    "text",
    "baseline",
    "tokens",
    "full",
    "fio",
    "pipeline",
    "device",
    "profile",
];

#[derive(clap::Args)]
#[group(id = "llama", requires = "server", conflicts_with_all = FOR_TABLES)]
#[command(next_help_heading = "With a llama-server command")]
pub struct Arguments {
    /// Serve even a model that fits in memory
    #[arg(long)]
    always: bool,
    /// The prompt's length in tokens, which is cut to fit the context
    #[arg(long, value_name = "N", default_value_t = 2048, value_parser = value_parser!(u32).range(1..=8192))]
    prompt_tokens: u32,
    /// How long each start of the server may take, with all its work
    #[arg(long, value_name = "SECONDS", default_value_t = 900, value_parser = value_parser!(u32).range(1..))]
    time_limit: u32,
    /// Your own command, such as `llama-server -m model.gguf`: compare it with and without Understage
    #[arg(last = true, value_name = "SERVER")]
    pub server: Vec<OsString>,
}

/// Those of the user's flags that `understage llama` takes too, such as `--memory`, as they were typed.
pub struct LauncherFlags(Vec<OsString>);

impl FromArgMatches for LauncherFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let launcher = crate::llama::Arguments::augment_args(clap::Command::new("llama"));
        let mut words = Vec::new();
        for flag in launcher.get_arguments().filter(|flag| flag.get_action().takes_values()) {
            let id = flag.get_id().as_str();
            if let Some(name) = flag.get_long()
                && matches.ids().any(|given| given == id)
            {
                let start = OsString::from(format!("--{name}="));
                let values = matches.get_raw(id).into_iter().flatten();
                words.extend(values.map(|value| OsString::from_iter([&*start, value])));
            }
        }
        Ok(Self(words))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

/// It reads flags that are defined elsewhere, and adds none.
impl Args for LauncherFlags {
    fn augment_args(command: clap::Command) -> clap::Command {
        command
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        command
    }
}

impl Arguments {
    fn start(&self, before: &[OsString], after: &[OsString]) -> Result<Server> {
        Server::start(&[before, &self.server, after].concat(), Duration::from_secs(self.time_limit.into()))
    }

    /// The words that put a program behind this executable's launcher.
    fn launcher(&self, flags: &LauncherFlags, stats: &Path) -> Result<Vec<OsString>> {
        let mut words = vec![env::current_exe()?.into(), "llama".into(), "--stats".into(), stats.into()];
        words.extend(flags.0.iter().cloned().chain(self.always.then(|| "--always".into())));
        words.push("--".into());
        Ok(words)
    }
}

pub fn run(
    arguments: &Arguments,
    flags: &LauncherFlags,
    serving: &serving::Options,
    rounds: u32,
) -> Result<()> {
    // Each start reads the configuration anew, and would find a pipe empty.
    for path in serving.inputs([]) {
        let is_stream = path.exists() && !path.is_file() && !path.is_dir();
        ensure!(!is_stream, "{} is read once for each start, so it must be a plain file", path.display());
    }
    let figure = serving.config(Default::default())?.memory.total;
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    let stats_path = folder.path().join("stats.json");
    let launcher = arguments.launcher(flags, &stats_path)?;

    // This start is not timed. It also does any download, and brings the program into memory for both sides.
    terminal::note("trying the command");
    let workload = Workload::learn(arguments.start(&launcher, &[])?, arguments.prompt_tokens as usize)
        .context("with Understage")?;
    let gpus = gpus(&arguments.start(&[], &["--list-devices".into()])?.output()?);
    let measure = |before: &[OsString]| {
        workload.make_cold()?;
        workload.run(arguments.start(before, &[])?)
    };

    let mut results = Vec::new();
    let mut alone_failure = None;
    let (mut expected, mut found) = (Vec::<Prediction>::new(), Vec::new());
    for round in 1..=rounds {
        terminal::note(format_args!("round {round} of {rounds}: with Understage"));
        fs::write(&stats_path, "")?;
        let (served, predictions) = measure(&launcher).context("with Understage")?;
        let stats: Stats = serde_json::from_slice(&fs::read(&stats_path)?)
            .context("the server did not end when it was asked to, so there are no statistics")?;
        let mut result = json!({ "understage": served, "stats": stats });
        // A side that has failed is not tried again.
        if alone_failure.is_none() {
            terminal::note(format_args!("round {round} of {rounds}: alone"));
            match measure(&[]) {
                Ok((alone, reference)) => {
                    result["alone"] = json!(alone);
                    for (name, speed) in SPEEDS {
                        let [served, alone] =
                            ["understage", "alone"].map(|side| number(&result[side][speed]));
                        result["ratios"][name] = (served / alone).into();
                    }
                    expected.extend(reference);
                    found.extend(predictions);
                }
                Err(error) => {
                    let failure: Failure = error.downcast()?;
                    terminal::complain("warning", format_args!("without Understage: {failure}"));
                    alone_failure = Some(failure.summary);
                }
            }
        }
        results.push(result);
    }
    if alone_failure.is_some() {
        // Medians of only the rounds that went well would flatter that side.
        for result in &mut results {
            (result["alone"], result["ratios"]) = (Value::Null, Value::Null);
        }
    }

    let check = check::compare(&expected, &found);
    let mut result = medians(&results.iter().collect::<Vec<_>>());
    result["alone_failure"] = alone_failure.into();
    result["check"] = json!(check);
    result["version"] = env!("CARGO_PKG_VERSION").into();
    result["llama_cpp_build"] = workload.build.as_str().into();
    result["model"] = json!({ "name": workload.name, "bytes": workload.model_bytes()? });
    result["machine"] = describe_machine();
    result["machine"]["memory_bytes"] = machine::memory_capacity().into();
    result["machine"]["gpus"] = gpus.into();
    result["memory_figure_bytes"] = figure.into();
    result["rounds"] = rounds.into();
    result["prompt_tokens"] = workload.prompt_tokens.into();
    result["new_tokens"] = NEW_TOKENS.into();
    result["notes"] = report::notes(&result).into();
    terminal::print(if serving.json { result.to_string() } else { report::render(&result) })?;
    ensure!(
        check.is_none_or(|check| check.verdict != Verdict::Disagree),
        "the results with and without Understage differ by more than rounding"
    );
    Ok(())
}

/// Each ratio's name, and the figure that it compares.
const SPEEDS: [(&str, &str); 2] =
    [("prompt", "prompt_tokens_per_second"), ("generation", "new_tokens_per_second")];

/// Reads the lines of `--list-devices`, such as `  CUDA0: NVIDIA RTX 3060 (12037 MiB, 11800 MiB free)`.
fn gpus(output: &str) -> Vec<String> {
    let lines = output.lines().skip_while(|line| !line.ends_with("Available devices:")).skip(1);
    let describe = |line: &str| {
        let (name, rest) = line.strip_prefix("  ")?.split_once(": ")?;
        let (description, sizes) = rest.rsplit_once(" (")?;
        // An accelerator such as BLAS has no memory.
        let mib = sizes.split_once(" MiB")?.0.parse().ok().filter(|&mib: &u64| mib > 0)?;
        // A remote device is named and described by its address.
        Some(if name.starts_with("RPC") {
            format!("a remote device, {mib} MiB")
        } else {
            format!("{name}: {description}, {mib} MiB")
        })
    };
    lines.filter_map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_devices_with_memory_are_gpus_and_no_address_is_kept() {
        let output = [
            "  Device 0: a line of the log (5 MiB)",
            "Available devices:",
            "  Vulkan0: Radeon (RADV) (8192 MiB, 8000 MiB free)",
            "  BLAS: MKL (0 MiB, 0 MiB free)",
            "  RPC0: attic:50052 (1024 MiB, 1024 MiB free)",
        ];
        assert_eq!(
            gpus(&output.join("\n")),
            ["Vulkan0: Radeon (RADV), 8192 MiB", "a remote device, 1024 MiB"]
        );
    }
}
