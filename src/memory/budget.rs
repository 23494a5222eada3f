//! Admits a memory plan, or refuses it with the numbers.

use bytesize::ByteSize;

use crate::error::{Result, ensure};

/// What an engine will allocate in one kind of memory, by purpose.
#[derive(Debug, Default)]
pub(crate) struct Ledger(Vec<(&'static str, u64)>);

impl Ledger {
    pub fn add(&mut self, purpose: &'static str, bytes: usize) {
        if bytes > 0 {
            self.0.push((purpose, bytes as u64));
        }
    }

    pub fn total(&self) -> u64 {
        self.0.iter().fold(0, |total, (_, bytes)| total.saturating_add(*bytes))
    }

    /// An unknown limit admits.
    pub fn admit(&self, memory: &str, limit_name: &str, limit: Option<u64>) -> Result<()> {
        let (total, limit) = (self.total(), limit.unwrap_or(u64::MAX));
        let item = |(purpose, bytes): &(&str, u64)| format!("{purpose} {}", ByteSize(*bytes));
        ensure!(
            total <= limit,
            Capacity,
            "the plan needs {total} bytes of {memory} memory ({}), but {limit_name} is {limit} bytes",
            self.0.iter().map(item).collect::<Vec<_>>().join(", ")
        );
        Ok(())
    }
}

/// The kernel's estimate of what can be allocated without swapping.
pub(crate) fn available_host_bytes() -> Option<u64> {
    let meminfo = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kib = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    kib.trim().strip_suffix(" kB")?.parse::<u64>().ok()?.checked_mul(1024)
}
