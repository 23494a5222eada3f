//! Runs a program in a process group of its own, to measure it and to end it with all that it has started.

use std::fs;
use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::fcntl::{OFlag, open};
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, killpg, signal};
use nix::sys::stat::Mode;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, getpgid, write};
use procfs_core::net::{TcpNetEntries, TcpState};
use procfs_core::{ExplicitSystemInfo, FromBufReadSI};

use super::child::spawn_dependent;
use crate::sys::proc::{counter, read};

/// How long killed processes get to give back their memory. One that waits for a dead disk never does.
const RELEASE_WAIT: Duration = Duration::from_secs(30);

/// Dropping it kills every process in it. A terminal's Ctrl-C does not reach them.
pub struct Group(Child);

/// How a program ended.
pub enum End {
    /// With this exit status.
    Status(i32),
    /// By the signal of this name.
    Signal(&'static str),
}

impl Group {
    /// Starts the program as the kernel's first choice to kill when memory runs out.
    pub fn start(command: &mut Command) -> io::Result<Self> {
        // SAFETY: this installs no handler. If our parent left the signal ignored, the program's end would go unnoticed.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        // SAFETY: these are single system calls that allocate nothing, which a forked child may make.
        unsafe {
            command.process_group(0).pre_exec(|| {
                // A sandbox may have no such file, and the program can run without it.
                let _ = open(c"/proc/self/oom_score_adj", OFlag::O_WRONLY, Mode::empty())
                    .and_then(|file| write(file, b"1000"));
                Ok(())
            })
        };
        spawn_dependent(command, SigSet::empty()).map(Self)
    }

    fn id(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    /// How the program ended, or `None` while it runs.
    pub fn end(&self) -> io::Result<Option<End>> {
        // It is not reaped until the drop, so no other group can be given its number.
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        Ok(match waitid(Id::Pid(self.id()), flags)? {
            WaitStatus::Exited(_, status) => Some(End::Status(status)),
            WaitStatus::Signaled(_, signal, _) => Some(End::Signal(signal.as_str())),
            _ => None,
        })
    }

    /// The process of this group that listens at an address. `None` also if a stranger listens there too.
    pub fn listener(&self, address: SocketAddrV4) -> Option<Member> {
        // Only the byte order matters to this table.
        let system = ExplicitSystemInfo {
            boot_time_secs: 0,
            ticks_per_second: 1,
            page_size: 1,
            is_little_endian: true,
        };
        let TcpNetEntries(sockets) =
            TcpNetEntries::from_buf_read(read("/proc/net/tcp").as_bytes(), &system).ok()?;
        let is_there = |local: SocketAddr| local == address.into();
        let mut listening = sockets
            .iter()
            .filter(|socket| socket.state == TcpState::Listen && is_there(socket.local_address));
        let (Some(socket), None) = (listening.next(), listening.next()) else { return None };
        let name = PathBuf::from(format!("socket:[{}]", socket.inode));
        self.members().find(|member| member.has_open(&name))
    }

    fn members(&self) -> impl Iterator<Item = Member> {
        let group = self.id();
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let processes =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw));
        processes.filter(move |&process| getpgid(Some(process)) == Ok(group)).map(Member)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = killpg(self.id(), Signal::SIGKILL);
        let start = Instant::now();
        while self.members().any(|member| !member.is_zombie()) && start.elapsed() < RELEASE_WAIT {
            sleep(Duration::from_millis(10));
        }
        let _ = self.0.try_wait();
    }
}

/// A process in a [`Group`].
#[derive(Clone, Copy)]
pub struct Member(Pid);

impl Member {
    fn entry(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }

    fn has_open(self, name: &Path) -> bool {
        let mut descriptors = fs::read_dir(self.entry("fd")).into_iter().flatten().flatten();
        descriptors.any(|entry| fs::read_link(entry.path()).is_ok_and(|target| target == name))
    }

    /// Whether all its threads have ended.
    fn is_zombie(self) -> bool {
        let status = read(self.entry("status"));
        status.contains("State:\tZ") && counter(&status, "Threads:").is_none_or(|threads| threads <= 1)
    }

    /// Where its relative paths start.
    pub fn working_folder(self) -> io::Result<PathBuf> {
        fs::read_link(self.entry("cwd"))
    }

    /// What it has read from disks, directly or into the page cache.
    pub fn bytes_read(self) -> Option<u64> {
        counter(&read(self.entry("io")), "read_bytes:")
    }

    /// The most memory that it has had resident, with the files that it maps.
    pub fn peak_resident_bytes(self) -> Option<u64> {
        Some(counter(&read(self.entry("status")), "VmHWM:")? << 10)
    }

    /// Asks it to end.
    pub fn terminate(self) -> io::Result<()> {
        Ok(kill(self.0, Signal::SIGTERM)?)
    }
}
