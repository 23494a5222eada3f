//! The simulator's device. A destination holds rubbish from the start of its transfer until that succeeds,
//! and staging is read only then.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Operation, Phase, World, world};
use crate::checkpoint::Table;
use crate::codec::{Codec, Dtype};
use crate::device::{BLANK_ROW, Cargo, Fence, Link, Transfer};
use crate::error::{Result, ensure};
use crate::memory::{Buffer, DeviceMemory};

struct Memory {
    address: usize,
    len: usize,
}

pub(crate) fn allocate(len: usize) -> Result<Buffer> {
    world(|world| {
        let fails = world.phase == Phase::Opening && world.fails(Operation::Allocation);
        ensure!(!fails, Device, "cannot allocate {len} bytes of simulated device memory");
        let address = world.next_address;
        world.next_address += (len + 1).next_multiple_of(256);
        world.device_memory.insert(address, vec![0; len]);
        Ok(Buffer::from_device(Box::new(Memory { address, len })))
    })
}

impl World {
    /// `None` unless they lie in one live allocation.
    pub(super) fn device_bytes(&mut self, address: usize, len: usize) -> Option<&mut [u8]> {
        let (start, bytes) = self.device_memory.range_mut(..=address).next_back()?;
        bytes.get_mut(address - start..address - start + len)
    }

    fn write(&mut self, address: usize, len: usize, bytes: Option<&[u8]>) {
        match (self.device_bytes(address, len), bytes) {
            (Some(out), Some(bytes)) => out.copy_from_slice(bytes),
            (Some(out), None) => out.fill(0xDB),
            (None, _) => self.require(false, "the device writes only to live memory"),
        }
    }
}

impl DeviceMemory for Memory {
    fn ordinal(&self) -> usize {
        0
    }

    fn address(&self) -> usize {
        self.address
    }

    fn len(&self) -> usize {
        self.len
    }

    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        world(|world| out.copy_from_slice(&world.device_memory[&self.address][offset..][..out.len()]));
        Ok(())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        super::with(|world| world.device_memory.remove(&self.address));
    }
}

pub(crate) struct SimulatedLink<T> {
    capacity: usize,
    flying: Vec<T>,
    /// With the bytes of a row as stored, and its values.
    codecs: Vec<(Codec, usize, usize)>,
}

impl<T: Cargo> SimulatedLink<T> {
    pub fn new(capacity: usize, tables: &[Table]) -> Self {
        let codecs =
            tables.iter().map(|table| (table.codec.clone(), table.row_bytes(Dtype::Raw), table.width()));
        Self { capacity, flying: Vec::new(), codecs: codecs.collect() }
    }

    /// Writes the right bytes, or else rubbish.
    fn write(codecs: &[(Codec, usize, usize)], cargo: &mut T, is_right: bool) {
        match cargo.transfer() {
            Transfer::Planes { staging, staged_at, slot } => {
                for (&at, plane) in staged_at.iter().zip(slot) {
                    let bytes = is_right.then(|| &staging.host()[at..][..plane.len()]);
                    world(|world| world.write(plane.address(), plane.len(), bytes));
                }
            }
            Transfer::Rows(rows) => {
                let (codec, stored, width) = &codecs[rows.table];
                let len = if rows.dtype == Dtype::Raw { *stored } else { width * rows.dtype.value_bytes() };
                let (source, mut out) = (rows.pinned_rows.unwrap_or(rows.staging).host(), vec![0; len]);
                let index = rows.staging.host()[rows.index_at..]
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&at| u32::from_le_bytes(at));
                for (output, row) in index.take(rows.tile.lines() * rows.heads).enumerate() {
                    out.fill(0);
                    if is_right && row != BLANK_ROW {
                        let isa = crate::codec::Isa::select(crate::DecoderKind::Auto).unwrap();
                        codec
                            .decode(isa, &source[row as usize * stored..][..*stored], rows.dtype, &mut out)
                            .unwrap();
                    }
                    let address = rows.tile.address()
                        + output / rows.heads * rows.tile.stride()
                        + output % rows.heads * len;
                    world(|world| world.write(address, len, is_right.then_some(&out)));
                }
            }
        }
    }
}

impl<T: Cargo> Link<T> for SimulatedLink<T> {
    fn has_room(&self) -> bool {
        self.flying.len() < self.capacity
    }

    fn start(&mut self, mut cargo: T) {
        Self::write(&self.codecs, &mut cargo, false);
        self.flying.push(cargo);
    }

    fn advance(&mut self, ended: &mut Vec<(T, Result<()>)>) -> bool {
        if !world(|world| world.device_is_late() || world.random.bool()) {
            let mut cargo = self.flying.swap_remove(world(|world| world.random.usize(..self.flying.len())));
            let fails = world(|world| world.fails(Operation::Upload));
            Self::write(&self.codecs, &mut cargo, !fails);
            ended.push((
                cargo,
                if fails { Err(crate::error::error!(Device, "a simulated upload failed")) } else { Ok(()) },
            ));
        }
        true
    }

    fn close(&mut self) -> Result<()> {
        self.flying.iter_mut().for_each(|cargo| Self::write(&self.codecs, cargo, false));
        world(|world| world.reach(Phase::TransfersAwaited));
        Ok(())
    }
}

/// A consumer that finishes at some time after its lease was released.
#[derive(Clone, Default)]
pub(super) struct Consumer(Arc<AtomicBool>);

impl Consumer {
    pub fn is_done(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Whether the engine still holds its fence.
    pub fn is_awaited(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl Fence for Consumer {
    fn has_passed(&self) -> bool {
        self.0.fetch_or(world(|world| world.random.u8(..40) == 0), Relaxed);
        self.is_done()
    }

    fn wait(&self) -> Result<()> {
        self.0.store(true, Relaxed);
        Ok(())
    }
}
