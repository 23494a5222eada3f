//! The simulator's disk. A buffer holds rubbish from the start of its read until that succeeds.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;

use super::{Disk, Read};
use crate::error::{Result, ensure};
use crate::sim::{self, Operation, Phase, World};

pub(crate) struct SimulatedDisk {
    pub depth: usize,
    pub reads: Vec<Read>,
}

fn attempt(read: &mut Read, world: &mut World) -> io::Result<usize> {
    let (descriptor, alignment) = (read.file.descriptor.clone(), read.file.data.alignment);
    let (offset, memory) = read.remainder();
    let addresses = [offset as usize, memory.len(), memory.as_ptr().addr()];
    if addresses.iter().any(|address| !address.is_multiple_of(alignment)) {
        return Err(io::Error::from_raw_os_error(libc::EINVAL));
    }
    let len = match world.random.u8(..16) {
        0 => return Err(io::Error::from_raw_os_error(libc::EINTR)),
        1 => world.random.usize(alignment..=memory.len()),
        _ => memory.len(),
    };
    match world.fails(Operation::Read) {
        true if world.random.bool() => Ok(0),
        true => Err(io::Error::from_raw_os_error(libc::EIO)),
        false => descriptor.file.read_at(&mut memory[..len], offset),
    }
}

impl Disk for SimulatedDisk {
    fn start(&mut self, mut read: Read) {
        assert!(self.reads.len() < self.depth, "the disk's queue overflows");
        read.remainder().1.fill(0xDB);
        sim::world(|world| world.reads.push((read.len(), self.reads.len())));
        self.reads.push(read);
    }

    fn advance(&mut self, ended: &mut Vec<(Read, Result<()>)>) -> Result<()> {
        sim::world(|world| {
            ensure!(!world.disk_breaks(), Io, "the simulated disk is broken");
            for _ in 0..if world.disk_is_late() { 0 } else { world.random.usize(..=self.reads.len()) } {
                let index = world.random.usize(..self.reads.len());
                let attempt = attempt(&mut self.reads[index], world);
                if let Some(outcome) = self.reads[index].record(attempt) {
                    ended.push((self.reads.swap_remove(index), outcome));
                }
            }
            world.reads_in_flight = self.reads.len();
            Ok(())
        })
    }

    fn ready(&self) -> BorrowedFd<'_> {
        unreachable!("a simulated engine never sleeps")
    }

    fn close(&mut self) -> Result<()> {
        // The kernel still writes, after a cancel too.
        self.reads.iter_mut().for_each(|read| read.remainder().1.fill(0xDB));
        sim::world(|world| world.reach(Phase::ReadsReaped));
        Ok(())
    }
}
