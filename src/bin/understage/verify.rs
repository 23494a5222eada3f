//! `understage verify`: whether a download is whole.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use serde_json::{Value, json};
use understage::{CancelToken, DownloadReport, FileReport, Verdict, VerifyOptions, verify_download};

use crate::{hub, terminal};

const DETAILS: &str = "\
It exits with status 1 if a file is bad. Each file gets one of these verdicts:

- match: the digest is the recorded one.
- no_record: nothing is wrong, but there is no digest to compare with, so wrong bytes would go
  unseen.
- mismatch: the digest differs from one that is recorded.
- holes: there is no record, and parts of the file were never written.
- damaged: there is no record, and the header does not parse or fit the file, or NAME.aria2 lies
  beside it.
- unreadable: the file is missing, a read failed, or it changed while it was read.

It checks every part of a GGUF. In a folder it checks every safetensors and GGUF file at any depth,
every shard that the index names, and any other file that has a record. Hidden files are left out.

Digests come from the Hugging Face cache, from what a download with --local-dir leaves, and from the
output of sha256sum beside the file: NAME.sha256, NAME.sha256sum, SHA256SUMS, SHA256SUMS.txt,
SHA256SUM, sha256sums, sha256sums.txt, sha256sum.txt, checksums.sha256 or checksum.sha256. Digests
that were taken from a broken copy match that copy.

--json prints whole, bytes, seconds and files. Each file has path, verdict, problems, bytes,
hole_bytes, sha256, recorded_sha256 and recorded_in.";

#[derive(clap::Args)]
#[command(after_long_help = DETAILS)]
pub struct Arguments {
    /// A Hugging Face folder, any file of a GGUF, or the id of a model in the Hugging Face cache
    checkpoint: PathBuf,
    /// Compare with this output of sha256sum, in place of any beside the checkpoint
    #[arg(long, value_name = "FILE")]
    sha256sums: Option<PathBuf>,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let started = Instant::now();
    let report = verify(arguments)?;
    let seconds = started.elapsed().as_secs_f64();
    let bytes: u64 = report.files.iter().map(|file| file.bytes).sum();
    if arguments.json {
        let files: Value = report.files.iter().map(file_json).collect();
        terminal::print(
            json!({ "whole": report.is_whole(), "bytes": bytes, "seconds": seconds, "files": files }),
        )?;
    } else {
        report.files.iter().try_for_each(|file| terminal::print(file_line(file)))?;
        terminal::print(format_args!("{} in {seconds:.1} s; {}", ByteSize(bytes), summary(&report)))?;
    }
    for problem in report.files.iter().flat_map(|file| &file.problems) {
        terminal::complain("error", problem);
    }
    ensure!(report.is_whole(), "{} is not whole", arguments.checkpoint.display());
    Ok(())
}

fn verify(arguments: &Arguments) -> Result<DownloadReport> {
    terminal::defer_interrupts()?;
    let cancel = CancelToken::new();
    let mut bar = None;
    let mut advance = |done, total| {
        bar.get_or_insert_with(|| terminal::progress(total, "bytes")).set_position(done);
        if terminal::check_interrupt().is_err() {
            cancel.cancel();
        }
    };
    let checkpoint = hub::resolve(&arguments.checkpoint)?;
    let mut options = VerifyOptions::new().cancel_on(&cancel).progress(&mut advance);
    if let Some(path) = &arguments.sha256sums {
        options = options.sha256sums(path);
    }
    let report = verify_download(checkpoint, options);
    terminal::check_interrupt()?;
    Ok(report?)
}

fn file_line(file: &FileReport) -> String {
    let sha256 = file.sha256.as_deref().unwrap_or("-");
    let path = file.path.to_string_lossy().replace('\n', "\\u000a");
    let holes = match file.hole_bytes {
        0 => String::new(),
        bytes => format!(" ({} in holes)", ByteSize(bytes)),
    };
    format!("{:12}{sha256:64}  {path}{holes}", file.verdict)
}

fn summary(report: &DownloadReport) -> String {
    let count = |verdict| report.files.iter().filter(|file| file.verdict == verdict).count();
    let all = report.files.len();
    let bad = report.files.iter().filter(|file| file.verdict.is_bad()).count();
    let matching = count(Verdict::Match);
    let unrecorded = count(Verdict::NoRecord);
    if bad > 0 {
        format!("{bad} of {all} file(s) bad")
    } else if matching == all {
        format!("all {all} file(s) match their recorded SHA-256")
    } else if matching == 0 {
        "not compared, because no digest is recorded: check these against the publisher's, or pass --sha256sums"
            .to_owned()
    } else {
        format!("{matching} file(s) match; {unrecorded} not compared, because no digest is recorded")
    }
}

fn file_json(file: &FileReport) -> Value {
    json!({
        "path": file.path.to_string_lossy(),
        "verdict": file.verdict.to_string(),
        "problems": file.problems,
        "bytes": file.bytes,
        "hole_bytes": file.hole_bytes,
        "sha256": file.sha256,
        "recorded_sha256": file.recorded_sha256,
        "recorded_in": file.recorded_in.as_ref().map(|path| path.to_string_lossy()),
    })
}
