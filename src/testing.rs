//! Helpers for the unit tests.

use std::fmt::Display;
use std::io::Write;

/// Says that the calling test cannot run on this machine. The test harness would hide `eprintln!`.
pub fn skip(reason: impl Display) {
    let thread = std::thread::current();
    writeln!(std::io::stderr(), "SKIPPED {}: {reason}", thread.name().unwrap()).unwrap();
}

/// A folder beside the test binary. The system's temporary folder is often in memory, with no direct I/O.
pub fn folder_on_disk() -> tempfile::TempDir {
    tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap()
}
