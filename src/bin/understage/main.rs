//! The `understage` command line.

mod bench;
mod demo;
mod doctor;
mod estimate;
mod gather;
mod hub;
mod input;
mod inspect;
#[path = "../../../engines/llama-cpp/launcher/mod.rs"]
mod llama;
mod model;
mod output;
mod planning;
mod profile;
mod replay;
mod selftest;
mod serving;
mod slots;
mod synth;
mod terminal;
mod timing;
mod top;
mod verify;
mod warnings;

use std::process::ExitCode;

use clap::Parser;

/// Serves n-gram table rows and routed experts from SSD into host or CUDA memory
#[derive(Parser)]
#[command(name = "understage", version)]
enum Command {
    /// Run a llama.cpp program, with its model's experts and tables served from SSD
    Llama(llama::Arguments),
    /// Show how your running models are doing, and what limits their speed
    Top(top::Arguments),
    /// Write small checkpoints of both families, serve them, and check every byte
    Demo(demo::Arguments),
    /// Show the tables and experts that a checkpoint holds
    Inspect(inspect::Arguments),
    /// Tell what some memory gives: the slots, and the tokens a second that this disk allows
    Estimate(estimate::Arguments),
    /// Tell whether a download is whole: find holes, and compare each file's SHA-256 with its record
    Verify(verify::Arguments),
    /// Fetch the table rows of a token sequence
    Gather(gather::Arguments),
    /// Acquire and release the experts of a routing trace
    Replay(replay::Arguments),
    /// Write a checkpoint with a published layout and random contents
    Synth(synth::Arguments),
    /// Compare a llama-server with and without Understage, or measure tables against other ways of reading
    Bench(bench::Arguments),
    /// Report what this machine gives, and how to fix what is slow
    Doctor(doctor::Arguments),
    /// Check every path against the oracle, on the host or a GPU
    Selftest(selftest::Arguments),
}

fn main() -> ExitCode {
    understage::unstable::sys::command::child::act_as_witness_if_asked();
    let outcome = match Command::parse() {
        Command::Llama(arguments) => llama::run(&arguments),
        Command::Top(arguments) => top::run(&arguments),
        Command::Demo(arguments) => demo::run(&arguments),
        Command::Inspect(arguments) => inspect::run(&arguments),
        Command::Estimate(arguments) => estimate::run(&arguments),
        Command::Verify(arguments) => verify::run(&arguments),
        Command::Gather(arguments) => gather::run(arguments),
        Command::Replay(arguments) => replay::run(&arguments),
        Command::Synth(arguments) => synth::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Selftest(arguments) => selftest::run(&arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::complain("error", format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
