//! A file in memory in which a process says how it is doing, for the other processes of its user.
//!
//! It is in no folder, so it ends with the process. A reader finds it by its name among each process's descriptors.
//! The writer holds a lock on it. A forked child inherits the descriptor but not the lock, so it is never taken for the
//! writer.
//!
//! The page has a checksum, the text's length, and the text. The checksum shows a read that overlapped a write.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use twox_hash::XxHash3_64;

use super::board::page_lock;

const NAME: &str = "understage-status";
const PAGE_BYTES: usize = 16 << 10;
const HEAD_BYTES: usize = 16;
const READ_ATTEMPTS: usize = 4;

/// The writer's end.
pub(crate) struct StatusPage(File);

impl StatusPage {
    pub fn new() -> io::Result<Self> {
        let file = File::from(memfd_create(NAME, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
        file.set_permissions(Permissions::from_mode(0o600))?;
        file.set_len(PAGE_BYTES as u64)?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        fcntl(&file, FcntlArg::F_SETLK(&page_lock(0)))?;
        Ok(Self(file))
    }

    /// Replaces the text. The seals refuse one that is too long.
    pub fn write(&self, text: &[u8]) -> io::Result<()> {
        let head = [XxHash3_64::oneshot(text), text.len() as u64].map(u64::to_le_bytes);
        self.0.write_all_at(&[head.as_flattened(), text].concat(), 0)
    }
}

/// Another process's page.
#[derive(Debug)]
pub struct FoundPage {
    file: File,
    /// The number of the process that writes it.
    pub process: u32,
}

impl FoundPage {
    /// Those that this user may read, by ascending process number.
    pub fn all() -> io::Result<Vec<Self>> {
        let link_text = format!("/memfd:{NAME} (deleted)");
        let mut pages = BTreeMap::new();
        for entry in fs::read_dir("/proc")?.flatten() {
            let Some(holder) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else {
                continue;
            };
            let links = fs::read_dir(entry.path().join("fd")).into_iter().flatten().flatten();
            for link in links.map(|link| link.path()) {
                if link.read_link().is_ok_and(|target| target.as_os_str() == &*link_text)
                    && let Some((inode, page)) = Self::open(&link, holder)
                {
                    pages.entry(inode).or_insert(page);
                }
            }
        }
        let mut pages: Vec<Self> = pages.into_values().collect();
        pages.sort_by_key(|page| page.process);
        Ok(pages)
    }

    fn open(link: &Path, holder: u32) -> Option<(u64, Self)> {
        // The descriptor may stand for a pipe or a terminal by now.
        let file =
            File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(link).ok()?;
        let status = file.metadata().ok().filter(|status| status.is_file())?;
        // A writer that is outside this process's namespace has no number in it.
        let process = u32::try_from(writer_of(&file)?).ok().filter(|&number| number > 0).unwrap_or(holder);
        Some((status.ino(), Self { file, process }))
    }

    /// `None` if the writer has closed it, or if it holds no whole text.
    pub fn read(&self) -> Option<Vec<u8>> {
        writer_of(&self.file)?;
        let mut page = vec![0; PAGE_BYTES];
        (0..READ_ATTEMPTS).find_map(|_| {
            self.file.read_exact_at(&mut page, 0).ok()?;
            text_of(&page).map(<[u8]>::to_vec)
        })
    }
}

fn writer_of(file: &File) -> Option<libc::pid_t> {
    let mut lock = page_lock(0);
    fcntl(file, FcntlArg::F_GETLK(&mut lock)).ok()?;
    (i32::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_pid)
}

fn text_of(page: &[u8]) -> Option<&[u8]> {
    let (head, rest) = page.split_at(HEAD_BYTES);
    let [checksum, len] = [0, 1].map(|word| u64::from_le_bytes(head.as_chunks().0[word]));
    rest.get(..len as usize).filter(|text| XxHash3_64::oneshot(text) == checksum)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_text_is_read() {
        let page = StatusPage::new().unwrap();
        let text = || {
            let mut bytes = vec![0; PAGE_BYTES];
            page.0.read_exact_at(&mut bytes, 0).unwrap();
            text_of(&bytes).map(<[u8]>::to_vec)
        };
        assert_eq!(text(), None);
        page.write(b"a longer text").unwrap();
        page.write(b"short").unwrap();
        assert_eq!(text().unwrap(), b"short");
        page.0.write_all_at(b"S", HEAD_BYTES as u64).unwrap();
        assert_eq!(text(), None);
        page.0.write_all_at(&[0xff; HEAD_BYTES], 0).unwrap();
        assert_eq!(text(), None);
        assert!(page.write(&[0; PAGE_BYTES]).is_err());
    }
}
