//! How the library behaves in the application's process: its threads, signals, output and files.
//! Each test runs again in a child process.

use std::fs;
use std::time::Duration;

use nix::sys::signal::SigSet;
use understage::{Acquire, Config, Device, DirectIo, Dtype, Engine, Gather, Pipeline, Rows, Sequence};

use crate::experts::check_random_acquires;
use crate::fallbacks::{AFFINITY, DIRECT_OPEN, RING_SETUP, deny};
use crate::pinned::pinned;
use crate::process::{Thread, library_threads, threads};
use crate::queue::{close_while_busy, submit};
use crate::rows::check_random_gather;
use crate::support::{Model, config, deployments, output_of_rerun, report_skip, rerun_in_child, wait_until};

/// An engine of each deployment, which has served rows and experts.
fn used_engines(model: &Model) -> Vec<Engine> {
    let engines: Vec<_> = deployments(24).iter().map(|config| model.engine(config)).collect();
    for (seed, engine) in (0..).zip(&engines) {
        check_random_gather(model, engine, seed);
        check_random_acquires(model, engine, seed);
    }
    engines
}

/// Waits for a whole second in which none of the library's threads runs. A thread that is asleep at
/// both ends of it, with the same count of context switches, has not run in between.
pub fn assert_library_threads_come_to_rest() {
    let mut earlier = library_threads();
    assert!(!earlier.is_empty());
    wait_until("no thread of the library runs for a second", || {
        std::thread::sleep(Duration::from_secs(1));
        let now = library_threads();
        let is_at_rest = now == earlier && now.iter().all(|thread| thread.is_asleep);
        earlier = now;
        is_at_rest
    });
    if earlier.iter().all(|thread| thread.context_switches == 0) {
        report_skip("this kernel does not count context switches");
    }
}

#[test]
fn an_idle_engine_uses_no_cpu() {
    if rerun_in_child(|child| child) {
        return;
    }
    let model = Model::deepseek();
    let engines = used_engines(&model);
    // A lease that is held and a completion that is not taken are no work.
    let _leases: Vec<_> =
        engines.iter().map(|engine| engine.acquire(&Acquire::new(0, &[1])).unwrap()).collect();
    for engine in &engines {
        submit(engine, &Gather::new(&[Sequence::new(&[], &[7])], Dtype::Raw));
    }
    let _unused: Vec<_> = deployments(24).iter().map(|config| model.engine(config)).collect();
    assert_library_threads_come_to_rest();
}

pub fn assert_library_threads_block_signals() {
    use libc::{
        SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGIO, SIGPIPE, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH,
    };
    let standard =
        [SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGIO, SIGPIPE, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH];
    let signals: Vec<_> = standard.into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX()).collect();
    for thread in library_threads() {
        for &signal in &signals {
            assert!(thread.blocks(signal), "{} does not block signal {signal}", thread.name);
        }
        // The application's crash handler and profiler must still hear from these threads.
        for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSYS, libc::SIGPROF] {
            assert!(!thread.blocks(signal), "{} blocks signal {signal}", thread.name);
        }
    }
}

#[test]
fn its_threads_are_named_and_block_the_applications_signals() {
    if rerun_in_child(|child| child) {
        return;
    }
    // New threads inherit this thread's mask, which must not do the library's work for it.
    SigSet::empty().thread_set_mask().unwrap();
    let model = Model::deepseek();
    let own_ids: Vec<_> = threads().iter().map(|thread| thread.id).collect();
    let _engines = used_engines(&model);

    // The other tests find the library's threads by their names.
    let is_known = |thread: &Thread| {
        own_ids.contains(&thread.id) || thread.name.starts_with("us-") || thread.name.starts_with("iou-")
    };
    wait_until("every new thread is named us-*", || threads().iter().all(is_known));
    for name in ["us-worker-0", "us-reader", "us-decoder", "us-pread"] {
        assert!(library_threads().iter().any(|thread| thread.name == name), "no thread is named {name}");
    }
    assert_library_threads_block_signals();
}

/// The handler of each signal. It is `None` for those that the C library keeps for itself.
fn signal_handlers() -> Vec<Option<libc::sighandler_t>> {
    let handler_of = |signal| {
        // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            (libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0).then_some(action.sa_sigaction)
        }
    };
    (1..=libc::SIGRTMAX()).map(handler_of).collect()
}

#[test]
fn it_installs_no_signal_handler_and_leaves_the_callers_mask_alone() {
    if rerun_in_child(|child| child) {
        return;
    }
    let signal_state = || (signal_handlers(), SigSet::thread_get_mask().unwrap());
    let before = signal_state();
    let model = Model::deepseek();
    let mut engines = used_engines(&model);
    engines.push(model.engine(&pinned(Config::default())));
    assert_eq!(signal_state(), before);
    drop(engines);
    assert_eq!(signal_state(), before);
}

/// Serves, and then meets a refused request, a missing GPU, a failed read and a changed file.
fn succeed_and_fail(model: &Model) {
    let engines = used_engines(model);
    close_while_busy(model.engine(&config(Pipeline::staged(), 24)), Duration::ZERO);
    check_random_gather(model, &model.engine(&pinned(Config::default())), 1);

    let mut on_missing_gpu = model.adapt(&Config::default());
    on_missing_gpu.device = Device::Cuda(99);
    Engine::open(&model.checkpoint, &on_missing_gpu).unwrap_err();

    model.truncate(fs::metadata(&model.path).unwrap().len() - 1);
    let last = [model.checkpoint.tables()[1].rows() - 1];
    for engine in engines {
        engine.acquire(&Acquire::new(0, &[u32::MAX - 1])).unwrap_err();
        engine.rows(&Rows::new(1, &last, Dtype::Raw), &mut [0; 264]).unwrap_err();
        engine.verify().unwrap_err();
    }
}

#[test]
fn it_never_prints_or_exits() {
    const START: &str = "the library's turn starts\n";
    const END: &str = "the library's turn ends\n";
    // With these calls denied, the library has warnings to give.
    for denials in [&[][..], &[RING_SETUP, DIRECT_OPEN, AFFINITY]] {
        let Some(output) = output_of_rerun(|child| deny(child, denials)) else {
            let qwen = Model::qwen(false);
            let deepseek = Model::deepseek();
            print!("{START}");
            eprint!("{START}");
            check_random_gather(&qwen, &qwen.engine(&Config::default()), 1);
            succeed_and_fail(&deepseek);
            print!("{END}");
            eprint!("{END}");
            return;
        };
        for stream in [output.stdout, output.stderr] {
            let text = String::from_utf8_lossy(&stream);
            let between = text.split_once(START).unwrap().1.split_once(END).unwrap().0;
            // The test harness has one line of its own, for a test that is slow.
            let printed: Vec<_> =
                between.lines().filter(|line| !line.contains("has been running for")).collect();
            assert!(printed.is_empty(), "{printed:?}");
        }
    }
}

#[test]
fn files_are_opened_read_only() {
    if rerun_in_child(|child| child) {
        return;
    }
    for model in [Model::qwen(false), Model::deepseek()] {
        let folder = model.folder.path().canonicalize().unwrap();
        let access_modes = || -> Vec<i32> {
            let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
            descriptors
                .filter(|entry| entry.path().read_link().is_ok_and(|target| target.starts_with(&folder)))
                .map(|entry| entry.file_name().to_str().unwrap().parse::<i32>().unwrap())
                // SAFETY: the call takes no pointer, and only reads the descriptor's flags.
                .map(|descriptor| unsafe { libc::fcntl(descriptor, libc::F_GETFL) } & libc::O_ACCMODE)
                .collect()
        };
        let without_engine = access_modes().len();
        for direct in [Config::default().io.direct, DirectIo::Off] {
            let mut config = Config::default();
            config.io.direct = direct;
            let engine = model.engine(&config);
            check_random_gather(&model, &engine, 1);
            let modes = access_modes();
            assert!(modes.len() > without_engine);
            assert!(modes.iter().all(|&mode| mode == libc::O_RDONLY), "{modes:?}");
        }
    }
}
