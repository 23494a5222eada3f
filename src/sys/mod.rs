//! Every call to the operating system that the standard library's portable API does not cover, and
//! every read of `/proc` and `/sys`. A port to another system starts here.

pub(crate) mod affinity;
pub(crate) mod available;
pub(crate) mod errno;
mod event_fd;
pub(crate) mod file;
mod fork;
pub(crate) mod holes;
mod mapping;
pub(crate) mod page_cache;
pub(crate) mod thread;
pub(crate) mod topology;
mod uring;

pub(crate) use event_fd::{EventFd, wait_readable};
pub(crate) use fork::ForkMark;
pub(crate) use mapping::{Mapping, populate};
pub(crate) use uring::Uring;
