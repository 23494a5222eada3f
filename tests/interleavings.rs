//! The engine's own atomics under every interleaving and reordering that loom can find.

#[path = "../src/runtime/handshake.rs"]
mod handshake;

use handshake::{ClosedFlag, SleepFlag};
use loom::sync::atomic::Ordering::{Acquire, Release};
use loom::sync::{Arc, Condvar, Mutex, atomic};
use loom::thread;

/// Stands for an inbox, which promises no more order than this.
type Mail = atomic::AtomicUsize;

/// Stands for an eventfd.
#[derive(Default)]
struct Signal(Mutex<bool>, Condvar);

impl Signal {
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

#[test]
fn a_sleeper_never_misses_mail() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let shared = Arc::new((SleepFlag::default(), Signal::default(), [Mail::new(0), Mail::new(0)]));
        let senders = [0, 1].map(|inbox| {
            let shared = shared.clone();
            thread::spawn(move || {
                shared.2[inbox].store(1, Release);
                if shared.0.needs_waking() {
                    shared.1.raise();
                }
            })
        });
        // A missed wake-up leaves this asleep, which loom reports as a deadlock.
        let (mail, mut received) = (|| shared.2.iter().map(|inbox| inbox.load(Acquire)).sum::<usize>(), 0);
        while received < 2 {
            let has_work = || std::mem::replace(&mut received, mail()) < received;
            shared.0.sleep_unless(has_work, || shared.1.wait_and_clear());
        }
        senders.into_iter().for_each(|sender| sender.join().unwrap());
    });
}

#[test]
fn mail_that_races_the_close_is_swept() {
    loom::model(|| {
        let shared = Arc::new((ClosedFlag::default(), Mail::new(0)));
        let theirs = shared.clone();
        let sender = thread::spawn(move || {
            theirs.1.store(1, Release);
            theirs.0.needs_sweeping()
        });
        shared.0.close();
        let closer_sweeps = shared.1.load(Acquire) == 1;
        assert!(sender.join().unwrap() || closer_sweeps);
    });
}
