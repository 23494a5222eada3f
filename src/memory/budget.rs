//! Checks a memory plan against a limit, and refuses it with the numbers.

use bytesize::ByteSize;

use crate::error::{Result, ensure};

/// What an engine will allocate in one kind of memory, by purpose.
#[derive(Debug, Default, Clone)]
pub(crate) struct Ledger(Vec<(&'static str, u64)>);

/// Something that a plan must fit in.
pub(crate) struct Limit {
    pub bytes: u64,
    pub name: String,
}

impl Limit {
    pub fn named(name: &str, bytes: Option<u64>) -> Option<Self> {
        Some(Self { bytes: bytes?, name: name.to_owned() })
    }
}

impl Ledger {
    pub fn add(&mut self, purpose: &'static str, bytes: usize) {
        if bytes > 0 {
            self.0.push((purpose, bytes as u64));
        }
    }

    pub fn items(&self) -> &[(&'static str, u64)] {
        &self.0
    }

    pub fn total(&self) -> u64 {
        self.0.iter().fold(0, |total, (_, bytes)| total.saturating_add(*bytes))
    }

    /// Each item, for a person.
    pub fn describe(&self) -> Vec<String> {
        self.0.iter().map(|(purpose, bytes)| format!("{purpose} {}", ByteSize(*bytes))).collect()
    }

    /// Any total fits a limit that is not known. `memory` names the kind of memory, for the message.
    pub fn check(&self, memory: &str, limit: Option<&Limit>) -> Result<()> {
        let Some(Limit { bytes: limit, name }) = limit else { return Ok(()) };
        let total = self.total();
        ensure!(
            total <= *limit,
            Capacity,
            "the plan needs {total} bytes of {memory} memory ({}), but {name} is {limit} bytes",
            self.describe().join(", ")
        );
        Ok(())
    }
}
