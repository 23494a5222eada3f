//! How a whole model is doing, for `understage top` and for the closing line of a run.
//!
//! An adapter says when each pass through the model begins and ends. The [`ledger`] divides the time, and the
//! [`verdict`] names the limit. A thread writes a [`Snapshot`] to the process's status page. The page therefore stays
//! true while a pass is stuck, and the passes make no system call for it. That thread sleeps while the model is idle.

mod ledger;
pub mod reuse;
mod share;
mod snapshot;
mod verdict;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{JoinHandle, current, park, park_timeout};
use std::time::{Duration, Instant};

pub use ledger::{Account, Phase, State, Work};
use ledger::{Ledger, Sample};
pub use share::ExpertShare;
pub use snapshot::Snapshot;

use super::{Engine, Stats};
use crate::lock::lock;
use crate::sys::process::processor_time;
use crate::sys::status_page::StatusPage;
use crate::sys::thread;

/// Between two snapshots of a model that is working.
const INTERVAL: Duration = Duration::from_millis(250);

/// Follows one model's engine. In a forked child it does nothing.
pub struct Monitor {
    model: Arc<Model>,
    writer: Option<JoinHandle<()>>,
}

struct Model {
    engine: Arc<Engine>,
    books: Mutex<Books>,
}

struct Books {
    ledger: Ledger,
    /// What the adapter counts, and the engine does not.
    adapter_stats: Stats,
    /// At the end of the latest pass. The verdict is about that work, and a context that is freed later must not change it.
    share: ExpertShare,
    /// Whether the writer must be woken for the next pass.
    is_writer_asleep: bool,
    is_closed: bool,
}

/// How a model is shown.
#[derive(Debug, Clone)]
pub struct Label {
    /// Its file or name.
    pub model: String,
    /// What runs it.
    pub host: String,
    /// What the adapter has found to make it slow.
    pub warnings: Vec<String>,
}

impl Monitor {
    /// With a label, `understage top` shows the model until this is dropped.
    pub fn new(engine: Arc<Engine>, label: Option<Label>) -> Self {
        let ledger = Ledger::new(sample(&engine));
        let books = Books {
            ledger,
            adapter_stats: Stats::default(),
            share: ExpertShare::default(),
            is_writer_asleep: false,
            is_closed: false,
        };
        let model = Arc::new(Model { engine, books: Mutex::new(books) });
        let writer = label.and_then(|label| {
            let warn = |cause: &_| tracing::warn!("`understage top` cannot show this model: {cause}");
            start_writer(model.clone(), label).inspect_err(warn).ok()
        });
        Self { model, writer }
    }

    /// This thread begins a pass of so many tokens, which ends any that it had under way. Give no phase for a few
    /// tokens that may be a short prompt, or else the next tokens of several sequences.
    pub fn begin_pass(&self, phase: Option<Phase>, tokens: usize) {
        let Some(mut books) = self.books() else { return };
        books.ledger.begin(current().id(), phase, tokens as u64, sample(&self.model.engine));
        if std::mem::take(&mut books.is_writer_asleep) {
            self.writer.iter().for_each(|writer| writer.thread().unpark());
        }
    }

    /// This thread's pass has ended.
    pub fn end_pass(&self) {
        if let Some(mut books) = self.books() {
            let engine = &self.model.engine;
            books.ledger.end(current().id(), sample(engine));
            books.share = engine.share_with(&engine.resizer.limits());
        }
    }

    /// Adds to the statistics that only the adapter can count.
    pub fn count(&self, add: impl FnOnce(&mut Stats)) {
        if let Some(mut books) = self.books() {
            add(&mut books.adapter_stats);
        }
    }

    /// The engine's totals, with those.
    pub fn stats(&self) -> Stats {
        self.model.engine.stats() + self.books().map(|books| books.adapter_stats).unwrap_or_default()
    }

    /// What limits the model's speed, once it has done some work.
    pub fn verdict(&self) -> Option<String> {
        let books = self.books()?;
        verdict::verdict(&books.ledger.accounts(), &books.share)
    }

    /// `None` in a forked child, where the lock may be held by a thread that no longer exists.
    fn books(&self) -> Option<MutexGuard<'_, Books>> {
        (!self.model.engine.status().is_inherited()).then(|| lock(&self.model.books))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let Some(writer) = self.writer.take() else { return };
        if self.books().map(|mut books| books.is_closed = true).is_none() {
            return std::mem::forget(writer);
        }
        writer.thread().unpark();
        let _ = writer.join();
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").field("engine", &self.model.engine).finish_non_exhaustive()
    }
}

fn sample(engine: &Engine) -> Sample {
    Sample { at: Instant::now(), stats: engine.stats(), is_waiting: engine.shared.counters.waiters.any() }
}

fn start_writer(model: Arc<Model>, label: Label) -> std::io::Result<JoinHandle<()>> {
    let page = StatusPage::new()?;
    model.write(&page, &label)?;
    thread::spawn("us-status", move || {
        // The slots of an idle model may shrink, or grow.
        model.engine.resizer.wake_on_change(current());
        let mut last_tick = (Instant::now(), processor_time());
        loop {
            let used = processor_time();
            let mut books = lock(&model.books);
            if books.is_closed {
                return;
            }
            let now = sample(&model.engine);
            books.ledger.tick(now, used.saturating_sub(last_tick.1), now.at - last_tick.0);
            last_tick = (now.at, used);
            let is_idle = books.ledger.state(now.at).0 == State::Idle;
            books.is_writer_asleep = is_idle;
            drop(books);
            // If this fails, a reader has the snapshot before.
            let _ = model.write(&page, &label);
            if is_idle { park() } else { park_timeout(INTERVAL) }
        }
    })
}

impl Model {
    fn write(&self, page: &StatusPage, Label { model, host, warnings }: &Label) -> std::io::Result<()> {
        let books = lock(&self.books);
        let (state, stalled_for) = books.ledger.state(Instant::now());
        let (work, stats) = (books.ledger.accounts(), self.engine.stats() + books.adapter_stats);
        let verdict = verdict::verdict(&work, &books.share);
        drop(books);
        let slots = self.engine.resizer.limits();
        let share = self.engine.share_with(&slots);
        let snapshot = Snapshot {
            pid: std::process::id(),
            model: model.clone(),
            host: host.clone(),
            state,
            state_seconds: stalled_for.as_secs_f64(),
            written_at: snapshot::unix_seconds(),
            total_slots: slots.iter().sum::<usize>() as u64,
            share,
            stats,
            verdict,
            work,
            warnings: warnings.clone(),
        };
        page.write(&serde_json::to_vec(&snapshot)?)
    }
}
