//! Finds the large look-up tables that no family's rules have claimed, so that a note can name them.

use std::collections::HashSet;

use super::Contents;
use super::folder::{Folder, is_draft};
use super::gguf::Gguf;

/// Parts of the names of published tables.
const TABLE_WORDS: [&str; 6] = [
    "ngram_emb",
    "engram_emb",
    "engram.emb",
    "multi_head_embedding",
    "embed_tokens_per_layer",
    "per_layer_token_embd",
];
/// No vocabulary has so many tokens, so a matrix with so many rows is a table, whatever its name.
const MIN_TABLE_ROWS: u64 = 1 << 20;

pub(super) struct Candidate<'a> {
    name: &'a str,
    rows: u64,
}

impl<'a> Candidate<'a> {
    /// `rows` is 0 unless the tensor is known to be a matrix.
    fn new(name: &'a str, rows: u64) -> Option<Self> {
        let is_named = || {
            name == "ple.weight"
                || (name.contains("emb") && TABLE_WORDS.iter().any(|word| name.contains(word)))
        };
        let is_large = rows >= MIN_TABLE_ROWS && !name.contains("expert");
        ((is_large || is_named()) && !is_draft(name)).then_some(Self { name, rows })
    }
}

pub(super) fn in_folder<'a>(folder: &'a Folder<'_>) -> Vec<Candidate<'a>> {
    let rows = |id| match folder.shape(id) {
        Some(&[rows, _]) => rows,
        _ => 0,
    };
    folder.names().filter_map(|(id, name)| Candidate::new(name, rows(id))).collect()
}

pub(super) fn in_gguf(gguf: &Gguf) -> Vec<Candidate<'_>> {
    let rows = |name| match gguf.dims(name) {
        Some(&[_, rows] | &[_, rows, 1] | &[_, rows, 1, 1]) => rows,
        _ => 0,
    };
    gguf.names().filter_map(|name| Candidate::new(name, rows(name))).collect()
}

/// Names the largest of those that are not served.
pub(super) fn note(mut candidates: Vec<Candidate<'_>>, contents: &Contents) -> Option<String> {
    if !contents.tables.is_empty() {
        // The small ones are the served tables' own scales and constants.
        let served: HashSet<&str> = contents.table_tensors.iter().map(|extent| &*extent.tensor).collect();
        candidates.retain(|found| found.rows >= MIN_TABLE_ROWS && !served.contains(found.name));
    }
    let name = candidates.iter().min_by_key(|found| (std::cmp::Reverse(found.rows), found.name))?.name;
    Some(format!("table {name} is not served: no keys of a known form say how to hash it"))
}
