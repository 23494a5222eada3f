//! What drives the actors: queues, threads, placement, admission and unwinding.

mod crew;
mod handshake;
mod mailbox;
pub(crate) mod numa;
mod router;
mod stage;

use std::sync::atomic;

pub(crate) use crew::Crew;
pub(crate) use mailbox::{Mailbox, Pickup, Ticketing};
pub(crate) use router::{Capacities, Router};
pub(crate) use stage::Shift;
