//! The tensors that the application's own loader must skip.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::Result;
use bytesize::ByteSize;
use serde::Serialize;
use understage::{Checkpoint, ExternalTensor};

use super::row;

const SHOWN_PATTERNS: usize = 24;

#[derive(Serialize)]
pub struct Listed<'a> {
    name: &'a str,
    file: Cow<'a, str>,
    start: u64,
    end: u64,
}

pub fn list(checkpoint: &Checkpoint) -> Vec<Listed<'_>> {
    let tensors = checkpoint.external_tensors().map(|tensor| {
        let range = tensor.range();
        Listed {
            name: tensor.name(),
            file: tensor.path().to_string_lossy(),
            start: range.start,
            end: range.end,
        }
    });
    tensors.collect()
}

/// Tensors whose names differ only in their numbers.
struct Group<'a> {
    first: &'a str,
    count: usize,
    bytes: u64,
}

pub fn print(checkpoint: &Checkpoint) -> Result<()> {
    let groups = group(checkpoint.external_tensors());
    let count: usize = groups.iter().map(|group| group.count).sum();
    let bytes = ByteSize(groups.iter().map(|group| group.bytes).sum());
    row(
        "skip",
        format_args!("the application's loader must leave out {count} tensors, {bytes}; --json lists each"),
    )?;
    for Group { first, count, bytes } in groups.iter().take(SHOWN_PATTERNS) {
        let name = if *count == 1 { (*first).to_owned() } else { pattern(first) };
        row("", format_args!("{count:>6} {:>10}  {name}", ByteSize(*bytes).to_string()))?;
    }
    match groups.len().saturating_sub(SHOWN_PATTERNS) {
        0 => Ok(()),
        more => row("", format_args!("and {more} more patterns")),
    }
}

/// The text around the last number of a name, and the index of that name's group.
struct Latest<'a> {
    before: &'a str,
    after: &'a str,
    place: usize,
}

impl Latest<'_> {
    /// Whether `name` is the same but for that number.
    fn matches(&self, name: &str) -> bool {
        name.strip_prefix(self.before).and_then(|rest| rest.strip_suffix(self.after)).is_some_and(is_number)
    }
}

fn group<'a>(tensors: impl Iterator<Item = ExternalTensor<'a>>) -> Vec<Group<'a>> {
    let mut groups: Vec<Group<'_>> = Vec::new();
    let mut places = HashMap::new();
    // A plane's tensors come together and differ only in their last number, so most names match the one
    // before them, and need no pattern of their own.
    let mut latest: Option<Latest<'_>> = None;
    for tensor in tensors {
        let name = tensor.name();
        let place = match &latest {
            Some(latest) if latest.matches(name) => latest.place,
            _ => {
                let place = *places.entry(pattern(name)).or_insert_with(|| {
                    groups.push(Group { first: name, count: 0, bytes: 0 });
                    groups.len() - 1
                });
                latest = numbers(name).last().map(|(start, end)| Latest {
                    before: &name[..start],
                    after: &name[end..],
                    place,
                });
                place
            }
        };
        groups[place].count += 1;
        groups[place].bytes += tensor.range().end - tensor.range().start;
    }
    groups
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The start and end of each number of a layer, an expert or a shard in a name. The digits of `w1` and
/// `scale_2` say what a tensor is, and are left alone.
fn numbers(name: &str) -> impl Iterator<Item = (usize, usize)> {
    let mut next = 0;
    name.split('.').filter_map(move |part| {
        let end = next + part.len();
        let digits = part.strip_prefix("shard_").unwrap_or(part);
        next = end + 1;
        is_number(digits).then_some((end - digits.len(), end))
    })
}

fn pattern(name: &str) -> String {
    let mut pattern = String::new();
    let mut copied = 0;
    for (start, end) in numbers(name) {
        pattern.extend([&name[copied..start], "*"]);
        copied = end;
    }
    pattern + &name[copied..]
}
