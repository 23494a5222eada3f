//! Writes the routing that an application sends, as a trace.
//!
//! A trace has a line for each token, with that token's ids in every layer. An application sends all its tokens for
//! one layer at a time. So each thread's acquires are collected into a pass, which ends at the last layer or when a
//! layer comes again.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread::{self, ThreadId};

use crate::checkpoint::ExpertBank;
use crate::error::{Result, ensure, error};
use crate::lock::lock;
use crate::policy::{BankShape, TokenCounter};
use crate::request::Acquire;
use crate::sys::file::create_private_file;

/// How every recorded trace starts, whatever its version.
const SIGNATURE: &str = r#"{"recorded_by":"understage","#;
const VERSION: u32 = 1;

pub(super) struct Recorder(Mutex<Recording>);

struct Recording {
    path: PathBuf,
    /// `None` after a write has failed.
    file: Option<File>,
    layers: usize,
    experts: u32,
    last_bank: usize,
    has_header: bool,
    token_counter: TokenCounter,
    passes: HashMap<ThreadId, Vec<LayerRouting>>,
}

/// One acquire.
struct LayerRouting {
    bank: usize,
    ids: Vec<u32>,
    tokens: usize,
}

impl Recorder {
    /// `banks` are the routed ones, and `last_bank` is the last of them that is served. If it `appends`, the
    /// file's trace is of the same banks.
    pub fn create(path: &Path, appends: bool, banks: &[ExpertBank], last_bank: usize) -> Result<Self> {
        let failed = |cause: io::Error| {
            error!(Io, "experts.record: cannot write {}: {cause}", path.display()).at(path).caused_by(&cause)
        };
        if path.exists() {
            ensure!(
                is_replaceable(path).map_err(failed)?,
                Config,
                "experts.record is {}, which exists and is not a recorded trace; choose another name",
                path.display()
            );
        }
        // Routing tells much about the prompts.
        let file = create_private_file(path, appends).map_err(failed)?;
        let has_header = file.metadata().map_err(failed)?.len() > 0;
        let shapes: Vec<BankShape> = banks.iter().map(super::plan::shape_of).collect();
        Ok(Self(Mutex::new(Recording {
            path: path.to_owned(),
            file: Some(file),
            layers: banks.len(),
            experts: banks.iter().map(ExpertBank::experts).max().unwrap_or(0),
            last_bank,
            has_header,
            token_counter: TokenCounter::new(&shapes),
            passes: HashMap::new(),
        })))
    }

    pub fn record(&self, bank: usize, ids: &[u32]) {
        let recording = &mut *lock(&self.0);
        let ids: Vec<u32> = ids.iter().copied().filter(|&id| id != Acquire::NONE).collect();
        // Chunk banks follow from the routed ones.
        if ids.is_empty() || bank >= recording.layers || recording.file.is_none() {
            return;
        }
        let thread = thread::current().id();
        let mut pass = recording.passes.remove(&thread).unwrap_or_default();
        if pass.last().is_some_and(|last| last.bank >= bank) {
            recording.write(&std::mem::take(&mut pass));
        }
        pass.push(LayerRouting { bank, tokens: recording.token_counter.count_tokens(bank, &ids), ids });
        if bank == recording.last_bank {
            recording.write(&pass);
        } else {
            recording.passes.insert(thread, pass);
        }
    }

    /// Writes the passes that have not ended.
    pub fn flush(&self) {
        let recording = &mut *lock(&self.0);
        for pass in std::mem::take(&mut recording.passes).values() {
            recording.write(pass);
        }
    }
}

fn is_replaceable(path: &Path) -> io::Result<bool> {
    if !path.is_file() {
        return Ok(false);
    }
    let mut start = Vec::new();
    File::open(path)?.take(SIGNATURE.len() as u64).read_to_end(&mut start)?;
    Ok(start.is_empty() || start == SIGNATURE.as_bytes())
}

impl Recording {
    /// `pass` is not empty. A layer with fewer tokens than the others gets the last lines, as the last layer of a
    /// prefill does in engines that compute it only for the tokens that they sample.
    fn write(&mut self, pass: &[LayerRouting]) {
        // Writing to a string cannot fail.
        let mut text = String::new();
        if !std::mem::replace(&mut self.has_header, true) {
            let Self { layers, experts, .. } = self;
            let top_k = pass[0].ids.len() / pass[0].tokens;
            let _ = writeln!(
                text,
                r#"{SIGNATURE}"version":{VERSION},"layers":{layers},"experts":{experts},"top_k":{top_k}}}"#
            );
        }
        let tokens = pass.iter().map(|layer| layer.tokens).max().unwrap_or(0);
        for tokens_left in (1..=tokens).rev() {
            let mut step: Vec<&[u32]> = vec![&[]; self.layers];
            for LayerRouting { bank, ids, tokens } in pass.iter().filter(|layer| layer.tokens >= tokens_left)
            {
                let top_k = ids.len() / tokens;
                step[*bank] = &ids[(tokens - tokens_left) * top_k..][..top_k];
            }
            let _ = writeln!(text, "{}", serde_json::json!(step));
        }
        if let Some(Err(cause)) = self.file.as_mut().map(|file| file.write_all(text.as_bytes())) {
            tracing::warn!(
                "experts.record: cannot write {}: {cause}; the trace ends here",
                self.path.display()
            );
            self.file = None;
        }
    }
}
