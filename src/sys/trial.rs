//! Runs code that may crash or hang in a forked child, so that it cannot harm this process.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, dup2_stderr, dup2_stdout, fork, getpid, getppid};

/// Why a trial did not pass.
#[derive(Debug, PartialEq, Eq)]
pub struct Failure {
    /// The last step that it announced.
    pub step: String,
    /// Its error, or that it crashed or hung.
    pub cause: String,
}

/// `trial` is given a function with which it announces each step.
pub fn run(limit: Duration, trial: impl FnOnce(&dyn Fn(&str)) -> Result<(), String>) -> Result<(), Failure> {
    let not_started =
        |cause: io::Error| Failure { step: "forking a process".into(), cause: cause.to_string() };
    let (mut reader, writer) = io::pipe().map_err(not_started)?;
    // SAFETY: the child never returns. If it needs a lock that another thread held, it hangs, and is killed.
    let child = match unsafe { fork() }.map_err(|cause| not_started(cause.into()))? {
        ForkResult::Parent { child } => child,
        ForkResult::Child => in_child(&writer, trial),
    };
    drop(writer);
    let deadline = Instant::now() + limit;
    let (mut said, mut piece) = (Vec::new(), [0; 512]);
    let is_in_time = loop {
        let left = PollTimeout::try_from(deadline.saturating_duration_since(Instant::now()))
            .unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(reader.as_fd(), PollFlags::POLLIN)], left) {
            Err(Errno::EINTR) => {}
            Ok(0) | Err(_) => break false,
            Ok(_) => match reader.read(&mut piece) {
                Ok(len @ 1..) => said.extend_from_slice(&piece[..len]),
                _ => break true,
            },
        }
    };
    if !is_in_time {
        let _ = kill(child, Signal::SIGKILL);
    }
    // The application may have reaped it.
    while waitpid(child, None) == Err(Errno::EINTR) {}

    let said = String::from_utf8_lossy(&said);
    let last = |kind: &str| said.lines().rev().find_map(|line| line.strip_prefix(kind)).map(str::to_owned);
    if last("passed").is_some() {
        return Ok(());
    }
    let cause = last("failed ").unwrap_or_else(|| if is_in_time { "it crashed" } else { "it hung" }.into());
    Err(Failure { step: last("step ").unwrap_or_default(), cause })
}

fn in_child(mut pipe: &io::PipeWriter, trial: impl FnOnce(&dyn Fn(&str)) -> Result<(), String>) -> ! {
    // A crash is to be silent: no core dump, no message, and none of the application's handlers.
    let _ = nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_CORE, 0, 0);
    if let Ok(nothing) = File::options().write(true).open("/dev/null") {
        let _ = (dup2_stdout(&nothing), dup2_stderr(&nothing));
    }
    for number in Signal::iterator() {
        // SAFETY: this installs no handler.
        let _ = unsafe { signal(number, SigHandler::SigDfl) };
    }
    let announce = |step: &str| drop(writeln!(&mut { pipe }, "step {step}"));
    let _ = match catch_unwind(AssertUnwindSafe(|| trial(&announce))) {
        Ok(Ok(())) => writeln!(pipe, "passed"),
        Ok(Err(cause)) => writeln!(pipe, "failed {cause}"),
        Err(_) => Ok(()),
    };
    exit_at_once(0)
}

/// Ends the process without running anything that the program has registered.
fn exit_at_once(status: i32) -> ! {
    // SAFETY: it may be called in any state.
    unsafe { libc::_exit(status) }
}

/// The same, but its output stays open until it has ended. Otherwise a parent that reads to the end of the output, and
/// then asks once whether the process is alive, may be told that it is.
pub fn exit_before_output_ends(status: i32) -> ! {
    let own = getpid();
    // SAFETY: the child makes only calls that are safe after a fork, and never returns.
    if let Ok(ForkResult::Child) = unsafe { fork() } {
        let mut has_ended = false;
        // One more pause follows the change of parent, which comes just before the end is reported.
        while !has_ended {
            has_ended = getppid() != own;
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    exit_at_once(status)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_names_its_step_and_cause() {
        let outcome = |seconds, end: fn() -> Result<(), String>| {
            let trial = |announce: &dyn Fn(&str)| {
                ["first", "second"].into_iter().for_each(announce);
                end()
            };
            run(Duration::from_secs(seconds), trial)
                .map_err(|Failure { step, cause }| format!("{step}: {cause}"))
        };
        assert_eq!(outcome(60, || Ok(())), Ok(()));
        assert_eq!(outcome(60, || Err("wrong bits".into())), Err("second: wrong bits".into()));
        assert_eq!(outcome(60, || std::process::abort()), Err("second: it crashed".into()));
        let hang = || loop {
            std::thread::park();
        };
        assert!(outcome(1, hang).is_err_and(|failure| failure.ends_with("it hung")));
    }
}
