//! The readers, on what people save and on seeded damage.

#[allow(dead_code, unused_imports, reason = "the binary uses the rest")]
#[path = "../../src/bin/understage/input/mod.rs"]
mod input;
mod mutation;
mod readers;
mod saved;
mod seeds;
