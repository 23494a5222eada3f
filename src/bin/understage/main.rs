//! The `understage` command line.

mod demo;
mod gather;
mod input;
mod inspect;
mod output;
mod replay;
mod serving;
mod synth;
mod terminal;
mod timing;

use std::process::ExitCode;

use clap::Parser;

/// Serves n-gram table rows and routed experts from SSD into host or CUDA memory
#[derive(Parser)]
#[command(name = "understage", version)]
enum Command {
    /// Write small checkpoints of both families, serve them, and check every byte
    Demo(demo::Arguments),
    /// Show the tables and experts that a checkpoint holds
    Inspect(inspect::Arguments),
    /// Fetch the table rows of a token sequence
    Gather(gather::Arguments),
    /// Acquire and release the experts of a routing trace
    Replay(replay::Arguments),
    /// Write a checkpoint with a published layout and random contents
    Synth(synth::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Demo(arguments) => demo::run(&arguments),
        Command::Inspect(arguments) => inspect::run(&arguments),
        Command::Gather(arguments) => gather::run(&arguments),
        Command::Replay(arguments) => replay::run(&arguments),
        Command::Synth(arguments) => synth::run(&arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::complain("error", format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
