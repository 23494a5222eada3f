//! Checks a memory plan against a limit, and refuses it with the numbers.

use bytesize::ByteSize;

use crate::error::{Result, ensure};
use crate::sys::available::Available;

/// The share of the available host memory that a plan may take. The rest is for the application's
/// next allocations, and for the kernel's estimate being wrong.
const USABLE_PERCENT: u64 = 88;

/// What an engine will allocate in one kind of memory, by purpose.
#[derive(Debug, Default, Clone)]
pub(crate) struct Ledger(Vec<(&'static str, u64)>);

/// Something that a plan must fit in.
pub(crate) struct Limit {
    pub bytes: u64,
    name: String,
}

impl Limit {
    pub fn named(name: &str, bytes: Option<u64>) -> Option<Self> {
        Some(Self { bytes: bytes?, name: name.to_owned() })
    }

    pub fn share_of(Available { bytes, source }: Available) -> Self {
        Self {
            bytes: (u128::from(bytes) * u128::from(USABLE_PERCENT) / 100) as u64,
            name: format!("{USABLE_PERCENT}% of the {bytes} bytes available ({source})"),
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_may_take_88_percent_and_no_byte_more() {
        let limit = Limit::share_of(Available { bytes: 1_000_000, source: "MemAvailable".into() });
        let mut plan = Ledger::default();
        plan.add("pinned tables", 880_000);
        assert!(plan.check("host", Some(&limit)).is_ok());
        plan.add("row lists", 1);
        assert_eq!(
            plan.check("host", Some(&limit)).unwrap_err().to_string(),
            "the plan needs 880001 bytes of host memory (pinned tables 859.4 KiB, row lists 1 B), \
             but 88% of the 1000000 bytes available (MemAvailable) is 880000 bytes"
        );
        assert!(plan.check("host", None).is_ok());
    }
}
