//! Support code for the `understage` command and the tests. Nothing in the core imports it.

#[cfg(feature = "cli")]
pub mod lab;
pub(crate) mod oracle;
#[cfg(feature = "cli")]
pub mod selftest;
pub mod synth;

use std::time::Duration;

pub use oracle::Oracle;

use crate::engine::Platform;
use crate::engine::assemble::Assembly;
use crate::{Checkpoint, Config, Engine, OpenOptions, Result};

/// [`Engine::open_with`], for tests of a GPU that does not answer: closing waits only `timeout` for it.
pub fn open_with_device_timeout(
    checkpoint: &Checkpoint,
    config: &Config,
    options: OpenOptions<'_>,
    timeout: Duration,
) -> Result<Engine> {
    let mut platform = Platform::system();
    platform.timeouts.device = timeout;
    Assembly::new(checkpoint, config, options, &platform)?.start()
}

/// Reading the text files that the command takes.
pub mod text {
    pub use crate::text::{NOT_UTF_8, decode, read, read_bounded};
}
