//! Runs a program as if it stood in this process's place: it gets our signals, each once, and we end as it does.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{self, Child, Command, ExitStatus, Stdio};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, kill, signal};
use nix::unistd::{Pid, getpgid, getpgrp};

use crate::sys::board::path_for_others;

const PASSED_ON: [Signal; 6] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGUSR1, Signal::SIGUSR2];
/// The name under which this executable is a [`Witness`]. `pkill understage` must not match it.
const WITNESS: &str = "signal-witness";
/// How long a signal may take to reach the witness too. A service manager signals one process after another.
const WITNESS_WAIT_MS: u8 = 200;

/// Starts the program, and waits for its end.
pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
    let awaited: SigSet = PASSED_ON.into_iter().chain([Signal::SIGCHLD]).collect();
    // SAFETY: this installs no handler. If our parent left the signal ignored, the program's end would go unnoticed.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let inherited = awaited.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let mut child = spawn_dependent(command, inherited)?;
    let pid = Pid::from_raw(child.id() as i32);
    // Without one, every signal is passed on.
    let mut witness = Witness::start(awaited).ok();
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let signal = awaited.wait()?;
        if signal == Signal::SIGCHLD {
            continue;
        }
        let went_to_all = witness.as_mut().is_some_and(|witness| witness.has_had(signal));
        if !went_to_all || getpgid(Some(pid)) != Ok(getpgrp()) {
            kill(pid, signal)?;
        }
    }
}

/// Starts a process that ends with this one. `kill -9` of the launcher would otherwise leave it running.
pub(super) fn spawn_dependent(command: &mut Command, blocked: SigSet) -> io::Result<Child> {
    // SAFETY: both are single system calls, which a forked child may make.
    unsafe {
        command.pre_exec(move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            Ok(blocked.thread_set_mask()?)
        })
    };
    command.spawn()
}

/// A process in our group that only tells us of its signals.
///
/// A terminal, a model switcher or a service manager signals all the processes at once, and nothing in a signal says
/// so. Passing that on would be a second one, which llama.cpp takes as "quit now".
struct Witness(Child);

impl Witness {
    fn start(blocked: SigSet) -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0(WITNESS).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        spawn_dependent(&mut command, blocked).map(Self)
    }

    fn has_had(&mut self, signal: Signal) -> bool {
        let Some(reports) = &mut self.0.stdout else { return false };
        let mut number = [0];
        while poll(&mut [PollFd::new(reports.as_fd(), PollFlags::POLLIN)], WITNESS_WAIT_MS) == Ok(1)
            && reports.read_exact(&mut number).is_ok()
        {
            if number[0] == signal as u8 {
                return true;
            }
        }
        false
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Does the witness's work, and never returns, if this process was started as one.
pub fn act_as_witness_if_asked() {
    if std::env::args_os().next().is_none_or(|name| name != WITNESS) {
        return;
    }
    let _ = prctl::set_name(c"signal-witness");
    let (awaited, mut reports) = (SigSet::from_iter(PASSED_ON), io::stdout());
    while let Ok(signal) = awaited.wait()
        && reports.write_all(&[signal as u8]).and_then(|()| reports.flush()).is_ok()
    {}
    process::exit(0)
}

/// Has the program, and those that it starts, load a library before all others. Keep the result until it has ended.
pub fn preload(command: &mut Command, library: &Path) -> io::Result<File> {
    const VARIABLE: &str = "LD_PRELOAD";
    let file = File::open(library)?;
    // The dynamic linker splits the list at these, and has no way to quote them.
    let is_plain = !library.as_os_str().as_encoded_bytes().iter().any(|byte| b" :$".contains(byte));
    let own = if is_plain { library.into() } else { path_for_others(&file)? };
    // An allocator or a sanitiser that the user preloads must stay first.
    let mut list = std::env::var_os(VARIABLE).filter(|list| !list.is_empty()).unwrap_or_default();
    list.extend([OsString::from(if list.is_empty() { "" } else { ":" }), own.into()]);
    command.env(VARIABLE, list);
    Ok(file)
}

/// Ends this process as the program ended.
pub fn exit_like(status: ExitStatus) -> ! {
    let Some(number) = status.signal() else { process::exit(status.code().unwrap_or(1)) };
    // The program's core dump is the one that matters.
    let _ = prctl::set_dumpable(false);
    let _ = signal_hook::low_level::emulate_default_handler(number);
    // This is how a shell reports it.
    process::exit(128 + number)
}
