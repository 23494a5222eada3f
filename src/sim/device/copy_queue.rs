//! The simulated accelerator's transfers. Each takes a random time, and may fail. Its destination holds rubbish
//! until it succeeds, and its staging is read only at that moment.

use std::time::{Duration, Instant};

use crate::checkpoint::Table;
use crate::codec::{Codec, DecoderKind, Dtype, Isa};
use crate::device::{BLANK_ROW, CopyQueue, EndedTransfer, RowTransfer, Stream, Transfer, TransferOwner};
use crate::error::{Result, error};
use crate::sim::scheduler::sleep_until;
use crate::sim::world::{Operation, world};

/// The stream of the copy queue. The application's have lower numbers.
const COPY_STREAM: Stream = Stream(usize::MAX);

/// What the device needs to know of a table.
struct TableForm {
    codec: Codec,
    stored_bytes: usize,
    width: usize,
}

struct InFlight {
    end: Instant,
    owner: Box<dyn TransferOwner>,
}

pub(super) struct SimulatedCopyQueue {
    capacity: usize,
    in_flight: Vec<InFlight>,
    tables: Vec<TableForm>,
    timeout: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Content {
    Right,
    Rubbish,
}

impl SimulatedCopyQueue {
    pub fn new(capacity: usize, tables: &[Table], timeout: Duration) -> Self {
        let form = |table: &Table| TableForm {
            codec: table.codec.clone(),
            stored_bytes: table.row_bytes(Dtype::Raw),
            width: table.width(),
        };
        world(|world| world.device.open_queues += 1);
        Self { capacity, in_flight: Vec::new(), tables: tables.iter().map(form).collect(), timeout }
    }

    fn write(&self, owner: &mut dyn TransferOwner, content: Content) {
        match owner.transfer() {
            Transfer::Planes { staging, staged_at, slot } => {
                for (&at, plane) in staged_at.iter().zip(slot) {
                    let bytes = (content == Content::Right).then(|| &staging.host()[at..][..plane.len()]);
                    world(|world| world.write(plane.address(), plane.len(), bytes));
                }
            }
            Transfer::Rows(rows) => self.write_rows(&rows, content),
        }
    }

    fn write_rows(&self, rows: &RowTransfer<'_>, content: Content) {
        let TableForm { codec, stored_bytes, width } = &self.tables[rows.table];
        let isa = Isa::select(DecoderKind::Auto).unwrap();
        let len = if rows.dtype == Dtype::Raw { *stored_bytes } else { width * rows.dtype.value_bytes() };
        let stored = rows.pinned_rows.unwrap_or(rows.staging).host();
        let index = &rows.staging.host()[rows.index_at..].as_chunks().0[..rows.tile.lines() * rows.heads];
        let mut out = vec![0; len];
        for (output, source) in index.iter().copied().map(u32::from_le_bytes).enumerate() {
            out.fill(0);
            if content == Content::Right && source != BLANK_ROW {
                let row = &stored[source as usize * stored_bytes..][..*stored_bytes];
                codec.decode(isa, row, rows.dtype, &mut out).unwrap();
            }
            let line = rows.tile.address() + output / rows.heads * rows.tile.stride();
            let address = line + output % rows.heads * len;
            world(|world| world.write(address, len, (content == Content::Right).then_some(&out)));
        }
    }
}

impl CopyQueue for SimulatedCopyQueue {
    fn has_room(&self) -> bool {
        self.in_flight.len() < self.capacity
    }

    fn start(&mut self, mut owner: Box<dyn TransferOwner>) {
        // Transfers overtake each other, so one's wait for a stream does not hold up the next.
        world(|world| world.device.busy_until.remove(&COPY_STREAM.0));
        if let Transfer::Rows(RowTransfer { stream_sync: Some(sync), .. }) = owner.transfer() {
            sync.before_write(COPY_STREAM).unwrap();
        } else {
            self.write(&mut *owner, Content::Rubbish);
        }
        let end = world(|world| world.soon(world.device.max_latency).max(world.stream_end(COPY_STREAM)));
        self.in_flight.push(InFlight { end, owner });
    }

    fn advance(&mut self, ended: &mut Vec<EndedTransfer>) -> bool {
        let now = world(|world| world.now);
        let due: Vec<_> = self.in_flight.extract_if(.., |transfer| transfer.end <= now).collect();
        let has_ended_any = !due.is_empty();
        for InFlight { mut owner, .. } in due {
            let fails = world(|world| world.fails(Operation::Upload));
            self.write(&mut *owner, if fails { Content::Rubbish } else { Content::Right });
            let outcome = if fails { Err(error!(Device, "a simulated upload failed")) } else { Ok(()) };
            ended.push(EndedTransfer { owner, outcome });
        }
        has_ended_any
    }

    fn close(&mut self) -> Result<()> {
        let deadline = world(|world| world.now) + self.timeout;
        let mut outcome = Ok(());
        for InFlight { end, mut owner } in std::mem::take(&mut self.in_flight) {
            sleep_until(end.min(deadline));
            if end <= deadline {
                self.write(&mut *owner, Content::Rubbish);
                self.in_flight.push(InFlight { end, owner });
            } else {
                let leak = error!(Device, "a simulated transfer is stuck; its memory is leaked");
                owner.leak(leak.clone());
                outcome = Err(leak);
            }
        }
        world(|world| {
            world.require(world.disk.open_queues == 0, "the disk closes before the device");
            world.device.open_queues -= 1;
        });
        outcome
    }
}
