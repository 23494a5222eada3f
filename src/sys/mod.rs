//! Every call to the operating system that the standard library's portable API does not cover, and
//! every read of `/proc` and `/sys`. A port to another system starts here.
//!
//! What is public is for this project's own command, bindings and plug-in, through `understage::unstable`.

pub(crate) mod activity;
pub(crate) mod affinity;
pub(crate) mod available;
pub mod board;
#[cfg(feature = "cli")]
pub mod command;
pub(crate) mod errno;
mod event_fd;
pub(crate) mod file;
pub(crate) mod file_events;
mod fork;
pub(crate) mod holes;
pub mod linking;
pub mod mapped_files;
mod mapping;
pub(crate) mod page_cache;
pub mod pages;
mod proc;
pub mod process;
pub mod status_page;
pub mod thread;
pub(crate) mod topology;
pub mod trial;
mod uring;

pub(crate) use event_fd::{EventFd, wait_readable};
pub(crate) use fork::ForkMark;
pub(crate) use mapping::{Mapping, populate};
pub(crate) use uring::Uring;
