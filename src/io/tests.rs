use std::os::unix::fs::FileExt;

use super::*;
use crate::config::DirectIo;
use crate::memory::Pages;
use crate::{RawCheckpoint, RawTable};

/// The kernel's own refusal, of a read that starts inside a sector.
#[test]
fn a_direct_read_that_is_refused_later_goes_through_the_page_cache_unless_it_is_required() {
    // The temporary folder is often in memory.
    let folder = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
    let (path, bytes) = (folder.path().join("table"), Vec::from_iter((0..=250).cycle().take(1 << 20)));
    std::fs::write(&path, &bytes).unwrap();
    let checkpoint = RawCheckpoint::new().table(RawTable::new(0, 64).extent(&path, 0, 100)).open().unwrap();
    let buffer = || Buffer::from_pages(Pages::new(1 << 16).unwrap(), None);

    for (mode, use_ring) in
        [DirectIo::Auto, DirectIo::Required].into_iter().flat_map(|m| [(m, true), (m, false)])
    {
        let Ok(files) = Files::open(&checkpoint, 0..1, mode, &mut Vec::new()) else { return };
        if files.open_at_once(0).unwrap().descriptor.file.read_at(buffer().host_mut(), 1).is_ok() {
            return;
        }
        let mut disk: Box<dyn Disk> = match Ring::new(4) {
            Ok(ring) if use_ring => Box::new(ring),
            _ => Box::new(PreadPool::new(4, 2, || ()).unwrap()),
        };
        (1..=4).for_each(|at| {
            disk.start(Read::new(files.open_at_once(0).unwrap(), at as u64, 99, buffer(), at))
        });
        let mut ended = Vec::new();
        while ended.len() < 4 {
            disk.advance(&mut ended).unwrap();
        }
        for (read, outcome) in ended {
            if mode == DirectIo::Auto {
                outcome.unwrap();
                assert_eq!(read.buffer.host()[..99], bytes[read.tag..][..99]);
            } else {
                let message = outcome.unwrap_err().to_string();
                assert!(
                    message.contains("table at byte") && message.contains("Invalid argument"),
                    "{message}"
                );
            }
        }
    }
}
