//! What drives the actors: inboxes, threads, placement, admission and unwinding.

pub(crate) mod actor_set;
mod cache_thread;
mod completion_queue;
mod executor;
mod handshake;
mod lending;
mod placement;
mod router;
mod runner;
pub(crate) mod scheduler;
mod status;

// For `handshake`, whose tests supply another.
use std::sync::atomic;

pub(crate) use actor_set::ActorSet;
pub(crate) use cache_thread::CacheThread;
pub(crate) use completion_queue::{Admission, CompletionFilter, CompletionQueue, Ended, RequestKind};
pub(crate) use executor::{Executor, ExecutorOptions, Releaser};
pub(crate) use placement::Placement;
pub(crate) use router::{Capacities, Router};
pub(crate) use status::Status;
