//! Finds the tensors that a PLE table is split into, and checks them against the split in the config.

use std::collections::BTreeMap;

use crate::checkpoint::folder::{Folder, Module, Tensor};
use crate::checkpoint::{decimal, list_some};
use crate::error::Result;

pub(super) const TABLE: &str = "ngram_embedding";

pub(super) struct Shard<'a> {
    /// Its name inside the module, without `.weight`.
    pub stem: &'a str,
    pub weight: Tensor<'a>,
}

impl Shard<'_> {
    pub fn scale_name(&self) -> String {
        format!("{}.weight_scale", self.stem)
    }
}

/// How `save_pretrained` splits a table: equal shards, but for a shorter last one.
pub(super) struct Sharding {
    pub rows: u64,
    pub parts: u64,
}

impl Sharding {
    fn shard_rows(&self) -> u64 {
        self.rows.div_ceil(self.parts)
    }

    /// The number of shards. Rounding their size up may make it less than `parts`.
    fn shards(&self) -> u64 {
        self.rows.div_ceil(self.shard_rows())
    }

    /// Each of `shards` must already be known to be a matrix.
    pub fn check(&self, folder: &Folder<'_>, prefix: &str, shards: &BTreeMap<u32, Shard<'_>>) -> Result<()> {
        let rows = total_rows(shards);
        let count = shards.len() as u64;
        let last = shards.last_key_value().map_or(0, |(&number, _)| u64::from(number));
        let table = format!(
            "{prefix}{TABLE} has {rows} rows in {count} shards, expected {} rows in {} shards",
            self.rows,
            self.shards()
        );
        let wanted = if rows < self.rows { self.shards().max(last + 1) } else { last + 1 };
        let is_missing =
            |number: &u64| u32::try_from(*number).is_ok_and(|number| !shards.contains_key(&number));
        let unsharded = shards.get(&0).is_some_and(|shard| shard.stem == TABLE);
        if count < wanted && !unsharded {
            let stem = shards.values().next().map_or(TABLE, |shard| shard.stem);
            let stem = stem.trim_end_matches(|digit: char| digit.is_ascii_digit());
            let missing =
                (0..wanted).filter(is_missing).map(|number| format!("{prefix}{stem}{number}.weight"));
            return Err(folder.refuse(format_args!("{table}; missing: {}", list_some(missing))));
        }
        if count == 1 && rows == self.rows {
            return Ok(());
        }
        if unsharded {
            let weight = &shards[&0].weight;
            return Err(folder.invalid(weight, format_args!("has {rows} rows, expected {} rows", self.rows)));
        }
        if count != self.shards() {
            return Err(folder.refuse(format_args!("{table}, as split_ngram_parts is {}", self.parts)));
        }
        for (&number, Shard { weight, .. }) in shards {
            let expected = self.shard_rows().min(self.rows - u64::from(number) * self.shard_rows());
            if weight.shape[0] != expected {
                let actual = weight.shape[0];
                return Err(
                    folder.invalid(weight, format_args!("has {actual} rows, expected {expected}; {table}"))
                );
            }
        }
        Ok(())
    }
}

pub(super) fn total_rows(shards: &BTreeMap<u32, Shard<'_>>) -> u64 {
    shards.values().fold(0, |rows, shard| rows.saturating_add(shard.weight.shape[0]))
}

/// Scales alone are what is left of a table whose weights are missing.
fn is_unknown_form(member: &str) -> bool {
    member.starts_with(TABLE) && !member.contains("scale")
}

/// The table's tensors by number, where an unsharded one is number 0. There is at least one.
pub(super) fn find<'a>(folder: &'a Folder<'a>, module: &Module<'a>) -> Result<BTreeMap<u32, Shard<'a>>> {
    let mut shards = BTreeMap::new();
    for (member, &id) in module.members.iter().filter(|(member, _)| member.starts_with(TABLE)) {
        let Some(stem) = member.strip_suffix(".weight") else { continue };
        let numbered = |label| decimal(stem[TABLE.len()..].strip_prefix(label)?);
        let Some(number) =
            numbered(".shard_").or_else(|| numbered(".shards.")).or((stem == TABLE).then_some(0))
        else {
            return Err(folder
                .unserved(id, "has an unknown name, expected shard_N.weight, shards.N.weight or weight"));
        };
        let weight = folder.tensor(id)?;
        if let Some(duplicate) = shards.insert(number, Shard { stem, weight }) {
            return Err(folder.invalid(&weight, format_args!("is a duplicate of {}", duplicate.weight.name)));
        }
    }
    if shards.is_empty() {
        if let Some((_, &id)) = module.members.iter().find(|(member, _)| is_unknown_form(member)) {
            return Err(folder.unserved(id, "is in an unknown form, expected a weight"));
        }
        let prefix = module.prefix;
        return Err(folder.refuse(format_args!(
            "the table is absent: expected {prefix}{TABLE}.shard_0.weight and the shards after it, or {prefix}{TABLE}.weight"
        )));
    }
    Ok(shards)
}
