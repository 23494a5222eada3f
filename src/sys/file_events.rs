//! What the kernel has seen done to some open files, by inotify. It sees nothing that another machine does.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Mutex};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

use super::file::path_of_descriptor;
use crate::lock::lock;

const METADATA: AddWatchFlags = AddWatchFlags::IN_ATTRIB.union(AddWatchFlags::IN_MOVE_SELF);

/// One queue of events for several files, because a user may have only so many queues.
pub(crate) struct FileEvents {
    queue: Inotify,
    seen: Mutex<BTreeMap<WatchDescriptor, Seen>>,
}

/// What has been done to one file since it was added.
#[derive(Clone, Copy, Default)]
pub(crate) struct Seen {
    pub has_been_written: bool,
    /// How often it was renamed, or its times, permissions or links were set.
    pub metadata_changes: u64,
    was_metadata_last: bool,
}

/// One file's events.
pub(crate) struct EventsOfFile(Arc<FileEvents>, WatchDescriptor);

impl FileEvents {
    /// `None` if the kernel gives no queue.
    pub fn new() -> Option<Arc<Self>> {
        let queue = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok()?;
        Some(Arc::new(Self { queue, seen: Mutex::default() }))
    }

    pub fn add(self: &Arc<Self>, file: &File) -> Option<EventsOfFile> {
        let kinds =
            METADATA | AddWatchFlags::IN_OPEN | AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_CLOSE_WRITE;
        let watch = self.queue.add_watch(&path_of_descriptor(file), kinds).ok()?;
        lock(&self.seen).entry(watch).or_default();
        Some(EventsOfFile(self.clone(), watch))
    }
}

impl EventsOfFile {
    pub fn seen(&self) -> Seen {
        let mut all = lock(&self.0.seen);
        for event in std::iter::from_fn(|| self.0.queue.read_events().ok()).flatten() {
            if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
                // A write may be among the events that were lost.
                all.values_mut().for_each(|seen| seen.has_been_written = true);
            }
            let Some(seen) = all.get_mut(&event.wd) else { continue };
            // A write through a mapping shows only when the file is closed. `touch` closes the file too, but it
            // sets the times between opening and closing.
            let is_closed_by_writer =
                event.mask.contains(AddWatchFlags::IN_CLOSE_WRITE) && !seen.was_metadata_last;
            seen.has_been_written |= is_closed_by_writer || event.mask.contains(AddWatchFlags::IN_MODIFY);
            seen.was_metadata_last = event.mask.intersects(METADATA);
            seen.metadata_changes += u64::from(seen.was_metadata_last);
        }
        all[&self.1]
    }
}
