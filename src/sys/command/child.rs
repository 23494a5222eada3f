//! Runs a program as if it stood in this process's place: it gets our signals, and we end as it does.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitStatus};
use std::time::Duration;
use std::{io, mem, ptr};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::unistd::Pid;

const PASSED_ON: [Signal; 6] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGUSR1, Signal::SIGUSR2];
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// It kills the program if `must_stop`, which it asks now and then.
pub fn run(command: &mut Command, must_stop: impl Fn() -> bool) -> io::Result<ExitStatus> {
    let awaited: SigSet = PASSED_ON.into_iter().chain([Signal::SIGCHLD]).collect();
    let inherited = awaited.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // SAFETY: both are single system calls, which a forked child may make.
    unsafe {
        command.pre_exec(move || {
            // Otherwise `kill -9` of the launcher would leave the program running, with all its memory.
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            Ok(inherited.thread_set_mask()?)
        })
    };
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if let Some(signal) = wait_for_signal(&awaited) {
            kill(Pid::from_raw(child.id() as i32), signal)?;
        }
        if must_stop() {
            child.kill()?;
        }
    }
}

/// Waits for up to [`CHECK_INTERVAL`], and returns a signal that the program has not got.
///
/// A terminal sends Ctrl-C to both of us. Passing that on would be a second one, which llama.cpp takes as "quit now".
fn wait_for_signal(awaited: &SigSet) -> Option<Signal> {
    let timeout = libc::timespec { tv_sec: 0, tv_nsec: CHECK_INTERVAL.subsec_nanos().into() };
    // SAFETY: all zeros is a valid `siginfo_t`, and the pointers are valid during the call.
    let (number, origin) = unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        (libc::sigtimedwait(ptr::from_ref(awaited.as_ref()), &raw mut info, &raw const timeout), info.si_code)
    };
    let signal = Signal::try_from(number).ok().filter(|signal| PASSED_ON.contains(signal))?;
    let is_from_keyboard = origin == libc::SI_KERNEL && signal != Signal::SIGHUP;
    (!is_from_keyboard).then_some(signal)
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
