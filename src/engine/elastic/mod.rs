//! Slots that follow the memory: they take what the process leaves of its figure, and give way to other programs.

mod governor;
mod member;
mod meter;

use std::time::{Duration, Instant};

use bytesize::{ByteSize, MIB};
pub(super) use governor::Membership;
pub(super) use member::Member;
use meter::Meter;

use super::Engine;
use super::plan::{Application, Budget, Footprint, Reading, least_figure, rounded_up};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::error::{ErrorKind, Result, ensure, error};
use crate::memory::slots::Retiring;
use crate::sys::process::release_free_heap;
use crate::sys::{Mapping, populate};

impl Engine {
    /// Lets the expert slots take up to `bytes`, and returns what they will take. That is never less than one token
    /// needs, nor more than the engine opened with. With `memory.elastic`, it is a ceiling.
    ///
    /// No address changes. The least valuable experts are evicted, and the memory of the slots that go is given back
    /// to the system. This does not wait: a slot goes once it is neither leased nor being read into. An acquire that
    /// needs more slots than are left gets them until its lease ends.
    pub fn resize_slots(&self, bytes: u64) -> Result<u64> {
        self.status().check_running()?;
        ensure!(self.can_resize, Request, "only slots in the engine's own host memory can be resized");
        if let Some(membership) = &*crate::lock::lock(&self.membership)
            && membership.limit_to(bytes)
        {
            return Ok(self.resizer.bytes_within(bytes));
        }
        self.stop_populating();
        let bytes = self.resizer.resize(bytes, Retiring::Careful);
        self.executor.advance();
        Ok(bytes)
    }

    /// The memory of the expert slots that are in use now.
    pub fn slot_bytes(&self) -> u64 {
        self.resizer.bytes_of(self.resizer.in_use())
    }

    /// Fails if the process could not take `bytes` more, even with the fewest slots. It is for the adapters that run a
    /// whole model, and is no part of the API.
    #[doc(hidden)]
    pub fn check_room(&self, bytes: u64) -> Result<()> {
        let Some(ceiling) = self.config.memory.ceiling else { return Ok(()) };
        if bytes == 0 && !governor::is_short() {
            return Ok(());
        }
        let check = || check_room(&read(ceiling.figure), bytes);
        check().or_else(|_| {
            release_free_heap();
            check()
        })
    }
}

fn read(figure: Option<u64>) -> Reading {
    Meter::new().read(figure, Duration::ZERO, governor::slots)
}

fn check_room(reading: &Reading, bytes: u64) -> Result<()> {
    let spare = reading.spare_slot_bytes() as i64;
    // A machine that is short for the moment fails no request, as it fails none without us.
    let limits = [(reading.under_figure(), true), (reading.on_machine().filter(|_| bytes > 0), false)];
    for (limit, is_figure) in limits {
        let Some(limit) = limit else { continue };
        let kept = if is_figure { limit.wanted / 4 } else { 0 };
        if limit.bytes + spare - kept < bytes as i64 {
            let rest = reading.held.saturating_sub(spare as u64);
            let total = ByteSize(reading.held.saturating_add_signed(limit.bytes));
            let request = if bytes > 0 {
                format!(", and this request needs {}", ByteSize(bytes))
            } else {
                String::new()
            };
            return Err(error!(
                Capacity,
                "too little memory: {total} is {}, expected at least {}: with the fewest experts in memory, the program \
                 and its context take {}{request}",
                if is_figure { "given" } else { "free" },
                rounded_up(least_figure(rest + bytes)),
                ByteSize(rest)
            ));
        }
    }
    Ok(())
}

impl Footprint {
    /// This process as it is now, with those behind the same launcher, and without the slots that they could give up.
    /// The caller adds what it has yet to allocate.
    pub fn measure() -> Self {
        let reading = read(None);
        let spare = reading.spare_slot_bytes();
        Self {
            held_bytes: reading.held.saturating_sub(spare),
            free_bytes: reading.free.map(|free| free + spare),
            capacity_bytes: Some(reading.capacity),
            ..Self::default()
        }
    }
}

impl Budget {
    /// [`Self::divide`] for an engine that joins this process, which has yet to write to `dense_bytes` and
    /// `working_bytes`. If the machine lacks the room, other programs' elastic slots are first made to give way.
    pub fn in_this_process(
        checkpoint: &Checkpoint,
        config: &Config,
        dense_bytes: u64,
        working_bytes: u64,
    ) -> Result<Self> {
        let engines = [(checkpoint, config.clone())];
        let measure = || Footprint { dense_bytes, working_bytes, ..Footprint::measure() };
        let divide = |footprint| Self::divide(Application::Process(footprint), &engines);
        release_free_heap();
        let footprint = measure();
        match divide(footprint) {
            Err(error) if error.kind() == ErrorKind::Capacity => {
                let free_bytes = footprint.capacity_bytes.map(|all| all.saturating_sub(footprint.held_bytes));
                let Ok(alone) = divide(Footprint { free_bytes, ..footprint }) else { return Err(error) };
                press_for(alone.least_free_bytes());
                divide(measure())
            }
            outcome => outcome,
        }
    }
}

/// Takes free memory, short of running out, until `bytes` are to be had or no more comes free. Then it gives all back.
/// The slots of other programs shrink meanwhile, and are slow to grow again.
fn press_for(bytes: u64) {
    const PIECE_BYTES: i64 = 16 * MIB as i64;
    const PATIENCE: Duration = Duration::from_millis(700);
    let mut meter = Meter::new();
    let mut taken = Vec::new();
    let mut last_gain = Instant::now();
    while last_gain.elapsed() < PATIENCE {
        let Some(limit) = meter.read(None, Duration::ZERO, Default::default).on_machine() else { return };
        if taken.len() as i64 * PIECE_BYTES + limit.bytes >= bytes as i64 {
            return;
        }
        if limit.bytes - PIECE_BYTES < limit.wanted / 2 {
            std::thread::sleep(Duration::from_millis(10));
            continue;
        }
        let Ok(piece) = Mapping::new(PIECE_BYTES as usize) else { return };
        if populate(piece.address()..piece.address() + piece.len()).is_err() {
            return;
        }
        taken.push(piece);
        last_gain = Instant::now();
    }
}
