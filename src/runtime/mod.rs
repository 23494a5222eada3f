//! What drives the actors: queues, threads, placement, admission and unwinding.

mod crew;
mod handshake;
mod mailbox;
pub(crate) mod numa;
mod router;
mod stage;
mod thread;

use std::sync::atomic;

pub(crate) use crew::Crew;
pub(crate) use mailbox::{Mailbox, Pickup, Ticketing};
pub(crate) use router::{Capacities, Router};
pub(crate) use stage::Shift;
pub(crate) use thread::{prepare_thread, spin_until};
