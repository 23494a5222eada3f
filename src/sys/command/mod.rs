//! What only the `understage` command asks of the operating system. The library never handles a signal or starts
//! a program.

pub(crate) mod bare_ring;
pub mod child;
pub mod group;
pub mod interrupts;
pub mod machine;
pub(crate) mod random_mapping;

use std::fs::File;
use std::io;

/// Closes a file, and reports what dropping it would hide. A network file system may say only now that it is full.
pub fn close(file: File) -> io::Result<()> {
    Ok(nix::unistd::close(file)?)
}
