//! The engine's own atomics under every interleaving and reordering that loom can find.

#[path = "../src/device/doorbell/flag.rs"]
mod flag;
#[path = "../src/runtime/handshake.rs"]
mod handshake;

use flag::DoorbellState;
use handshake::{ClosedFlag, SleepFlag};
use loom::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use loom::sync::{Arc, Condvar, Mutex, atomic};
use loom::thread;

/// Stands for an inbox, which promises no more order than this.
type Inbox = atomic::AtomicUsize;

/// Stands for an eventfd.
#[derive(Default)]
struct EventFd(Mutex<bool>, Condvar);

impl EventFd {
    fn raise(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    fn wait_and_clear(&self) {
        let mut is_raised = self.0.lock().unwrap();
        while !std::mem::take(&mut *is_raised) {
            is_raised = self.1.wait(is_raised).unwrap();
        }
    }
}

#[derive(Default)]
struct Receiver {
    asleep: SleepFlag,
    event_fd: EventFd,
    inboxes: [Inbox; 2],
}

#[test]
fn a_sleeper_never_misses_a_message() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let receiver = Arc::new(Receiver::default());
        let senders = [0, 1].map(|inbox| {
            let receiver = receiver.clone();
            thread::spawn(move || {
                receiver.inboxes[inbox].store(1, Release);
                if receiver.asleep.needs_waking() {
                    receiver.event_fd.raise();
                }
            })
        });
        // A missed wake-up leaves this asleep, which loom reports as a deadlock.
        let mut received = 0;
        while received < 2 {
            let has_work = || {
                let before = received;
                received = receiver.inboxes.iter().map(|inbox| inbox.load(Acquire)).sum();
                received > before
            };
            receiver.asleep.sleep_unless(has_work, || receiver.event_fd.wait_and_clear());
        }
        for sender in senders {
            sender.join().unwrap();
        }
    });
}

#[test]
fn a_message_that_races_the_close_is_discarded() {
    loom::model(|| {
        let closed = Arc::new(ClosedFlag::default());
        let inbox = Arc::new(Inbox::new(0));
        let sender = thread::spawn({
            let closed = closed.clone();
            let inbox = inbox.clone();
            move || {
                inbox.store(1, Release);
                closed.needs_discarding()
            }
        });
        closed.close();
        let closer_discards = inbox.load(Acquire) == 1;
        assert!(sender.join().unwrap() || closer_discards);
    });
}

/// A gate's doorbell, with the staging that its flag guards.
#[derive(Default)]
struct Gate {
    word: atomic::AtomicU64,
    /// The number of the step whose rows it holds.
    staging: atomic::AtomicU32,
}

/// What a stream does. Its plain stores are swaps here, because loom would otherwise let one be ordered before
/// a compare-and-swap that it has overwritten, which no processor does.
impl Gate {
    fn submit(&self, step: u32) {
        self.word.swap(flag::announcement(step), AcqRel);
    }

    /// Returns the step whose rows it decoded.
    fn replay(&self) -> u32 {
        self.word.fetch_or(1 << 32, AcqRel);
        while self.word.load(Acquire) & flag::RAISED == 0 {
            thread::yield_now();
        }
        let decoded = self.staging.load(Relaxed);
        self.word.swap(0, AcqRel);
        decoded
    }
}

/// What the gate's thread does for these steps.
fn serve(gate: &Gate, steps: [u32; 2]) {
    let mut last_served = 0;
    for step in steps {
        let reached = loop {
            match flag::poll(&gate.word) {
                DoorbellState::Submitted(reached) if reached > last_served => break reached,
                DoorbellState::Submitted(reached) => panic!("step {reached} is waiting, and has been served"),
                DoorbellState::UnannouncedReplay => panic!("a replay seems to have had no submit"),
                DoorbellState::Idle | DoorbellState::Raised { .. } => thread::yield_now(),
            }
        };
        if reached == step {
            gate.staging.store(step, Relaxed);
            flag::raise(&gate.word, step);
        }
        last_served = step;
    }
}

fn check_two_steps(launches_first: bool) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(4);
    model.check(move || {
        let gate = Arc::new(Gate::default());
        let stream = thread::spawn({
            let gate = gate.clone();
            move || {
                gate.submit(1);
                if launches_first {
                    assert_eq!(gate.replay(), 1);
                }
                gate.submit(2);
                assert_eq!(gate.replay(), 2);
            }
        });
        serve(&gate, [1, 2]);
        stream.join().unwrap();
    });
}

#[test]
fn each_replay_gets_its_own_steps_rows() {
    check_two_steps(true);
}

#[test]
fn the_flag_of_a_step_that_was_not_launched_is_not_taken_for_the_next() {
    check_two_steps(false);
}
