//! The simulator's disk. Each read takes a random time, and may be interrupted, put off, cut short or failed.
//! Its buffer holds rubbish from its start until it succeeds.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::scheduler::sleep_until;
use super::world::{Faults, Operation, World, random_max_delay, world};
use crate::checkpoint::SourceFile;
use crate::config::ReaderKind;
use crate::error::{Result, error};
use crate::io::{DirectFile, Disk, DiskOptions, OpenedDisk, Read, Storage};
use crate::sys::EventFd;
use crate::sys::file::{read_at, write_all_at};

pub(super) const RUBBISH: u8 = 0xDB;
/// The message of the error with which a disk breaks as a whole.
pub(super) const BROKEN: &str = "the simulated disk is broken";

/// A read, as the disk saw it start.
#[derive(Debug)]
pub(super) struct LoggedRead {
    pub len: usize,
    pub drive: usize,
    /// How many were in its queue before it.
    pub ahead: usize,
}

/// What sets one drive apart from the others.
#[derive(Default)]
pub(super) struct DriveState {
    /// With this, it serves one attempt after another, and each takes so long.
    pub read_time: Option<Duration>,
    /// It happens after so many more attempts.
    pub mishap: Option<(u32, Mishap)>,
    busy_until: Option<Instant>,
}

pub(super) enum Mishap {
    /// Every read fails from then on.
    Fails,
    /// This file is overwritten with rubbish, while reads of it are in flight.
    Changes(PathBuf),
    Shrinks(PathBuf),
}

impl DriveState {
    /// Counts an attempt, and says whether the drive has failed.
    fn has_failed(&mut self) -> bool {
        let open = |path| File::options().write(true).open(path).unwrap();
        match &mut self.mishap {
            None => return false,
            Some((0, Mishap::Fails)) => return true,
            Some((0, Mishap::Shrinks(path))) => open(path).set_len(1).unwrap(),
            Some((0, Mishap::Changes(path))) => {
                let file = open(path);
                write_all_at(&file, &vec![RUBBISH; file.metadata().unwrap().len() as usize], 0).unwrap();
            }
            Some((left, _)) => {
                *left -= 1;
                return false;
            }
        }
        self.mishap = None;
        false
    }
}

pub(super) struct DiskState {
    /// What reads must be aligned to. With 1, the engine is to read through the page cache.
    pub alignment: usize,
    pub max_latency: Duration,
    /// By the engine's numbers for them.
    pub drives: [DriveState; 3],
    pub log: Vec<LoggedRead>,
    /// When each write of the disk cache began, and its bytes.
    pub writes: Vec<(Instant, usize)>,
    pub open_queues: usize,
    /// When the next read ends, under the descriptor of each queue that has any in flight.
    next_ends: BTreeMap<RawFd, Instant>,
}

impl DiskState {
    pub fn new(random: &mut Rng) -> Self {
        Self {
            alignment: [1, 512, 4096][random.usize(..3)],
            max_latency: random_max_delay(random),
            drives: Default::default(),
            log: Vec::new(),
            writes: Vec::new(),
            open_queues: 0,
            next_ends: BTreeMap::new(),
        }
    }

    pub fn next_end(&self, queue: RawFd) -> Option<Instant> {
        self.next_ends.get(&queue).copied()
    }
}

pub(super) struct SimulatedStorage;

impl Storage for SimulatedStorage {
    /// The file is really buffered, and the simulated disk checks the alignment.
    fn open_direct(&self, source: &SourceFile) -> Result<io::Result<DirectFile>> {
        Ok(Ok(DirectFile { file: source.reopen_buffered()?, alignment: world(|world| world.disk.alignment) }))
    }

    fn open_disk(&self, options: &DiskOptions) -> Result<OpenedDisk> {
        let disk = SimulatedDisk {
            depth: options.depth,
            queued: Vec::new(),
            in_flight: Vec::new(),
            name: EventFd::new()?,
        };
        world(|world| world.disk.open_queues += 1);
        Ok(OpenedDisk { disk: Box::new(disk), kind: ReaderKind::IoUring, warning: None })
    }

    fn make_direct(&self, _: &File, _: usize) -> io::Result<usize> {
        Ok(world(|world| world.disk.alignment))
    }

    fn read_up_to(&self, file: &File, out: &mut [u8], offset: u64) -> io::Result<usize> {
        out.fill(RUBBISH);
        if wait_for_cache_io(out, offset) {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        read_at(file, out, offset)
    }

    /// The bytes land in two parts, in either order, and other threads run in between. A failure tears the write.
    fn write_all_at(&self, file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        let (cut, is_reversed) = world(|world| {
            world.disk.writes.push((world.now, bytes.len()));
            (world.random.usize(..=bytes.len()), world.random.bool())
        });
        let mut parts = [(&bytes[..cut], offset), (&bytes[cut..], offset + cut as u64)];
        parts.rotate_left(is_reversed.into());
        for (part, at) in parts {
            if wait_for_cache_io(bytes, offset) {
                return Err(io::Error::from_raw_os_error(libc::ENOSPC));
            }
            write_all_at(file, part, at)?;
        }
        Ok(())
    }
}

/// Lets the time of one of the disk cache's own reads or writes pass, and says whether that is to fail.
fn wait_for_cache_io(bytes: &[u8], offset: u64) -> bool {
    sleep_until(world(|world| world.soon(world.disk.max_latency)));
    world(|world| {
        let figures = [offset as usize, bytes.len(), bytes.as_ptr().addr()];
        let is_aligned = figures.iter().all(|figure| figure.is_multiple_of(world.disk.alignment));
        world.require(is_aligned, "the disk cache's own I/O is aligned");
        // It is not among `world.failed`, because it is no excuse for a request's failure.
        matches!(world.faults, Faults::OneIn(count) if world.random.u32(..8 * count) == 0)
    })
}

struct SimulatedDisk {
    depth: usize,
    /// As in io_uring, nothing happens to these until the next `advance`.
    queued: Vec<Read>,
    /// Each with the time at which its attempt ends.
    in_flight: Vec<(Instant, Read)>,
    /// It is never raised. The simulated scheduler knows this queue by its number.
    name: EventFd,
}

/// What the kernel answers to the read's next attempt.
fn attempt(read: &mut Read, world: &mut World) -> io::Result<usize> {
    let alignment = world.disk.alignment;
    if world.disk.drives[read.drive()].has_failed() {
        return Err(io::Error::from_raw_os_error(libc::EIO));
    }
    let attempt = read.next_attempt();
    let figures = [attempt.offset as usize, attempt.out.len(), attempt.out.as_ptr().addr()];
    world.require(figures.iter().all(|figure| figure.is_multiple_of(alignment)), "a direct read is aligned");
    let len = match world.random.u8(..16) {
        0 => return Err(io::Error::from_raw_os_error(libc::EINTR)),
        1 if world.random.bool() => return Err(io::Error::from_raw_os_error(libc::EAGAIN)),
        1 | 2 => world.random.usize(alignment..=attempt.out.len()),
        _ => attempt.out.len(),
    };
    if !world.fails(Operation::Read) {
        return read_at(attempt.file, &mut attempt.out[..len], attempt.offset);
    }
    // Either the file has been truncated, or the drive has failed.
    if world.random.bool() { Ok(0) } else { Err(io::Error::from_raw_os_error(libc::EIO)) }
}

impl Disk for SimulatedDisk {
    fn start(&mut self, mut read: Read) {
        let drive = read.drive();
        let earlier = self.queued.iter().chain(self.in_flight.iter().map(|(_, read)| read));
        let ahead = earlier.filter(|other| other.drive() == drive).count();
        read.next_attempt().out.fill(RUBBISH);
        world(|world| {
            world.require(ahead < self.depth, "the reads in flight fit the drive's queue");
            world.disk.log.push(LoggedRead { len: read.len(), drive, ahead });
        });
        self.queued.push(read);
    }

    fn advance(&mut self, ended: &mut Vec<(Read, Result<()>)>) -> Result<()> {
        world(|world| {
            if matches!(world.faults, Faults::OneIn(_)) && world.random.u32(..4000) == 0 {
                world.failed.push(Operation::Read);
                return Err(error!(Io, "{BROKEN}"));
            }
            let now = world.now;
            for (_, mut read) in self.in_flight.extract_if(.., |(end, _)| *end <= now) {
                let result = attempt(&mut read, world);
                match read.record(result) {
                    Some(outcome) => ended.push((read, outcome)),
                    None => self.queued.push(read),
                }
            }
            for read in self.queued.drain(..) {
                let drive = &mut world.disk.drives[read.drive()];
                let start = drive.busy_until.map_or(now, |until| until.max(now));
                drive.busy_until = drive.read_time.map(|time| start + time);
                let end = drive.busy_until.unwrap_or_else(|| world.soon(world.disk.max_latency));
                self.in_flight.push((end, read));
            }
            let name = self.name.fd().as_raw_fd();
            match self.in_flight.iter().map(|(end, _)| *end).min() {
                Some(end) => world.disk.next_ends.insert(name, end),
                None => world.disk.next_ends.remove(&name),
            };
            Ok(())
        })
    }

    fn ready(&self) -> BorrowedFd<'_> {
        self.name.fd()
    }

    fn close(&mut self) -> Result<()> {
        // The kernel still writes, even after a cancel.
        for (_, read) in &mut self.in_flight {
            read.next_attempt().out.fill(RUBBISH);
        }
        world(|world| world.disk.open_queues -= 1);
        Ok(())
    }
}
