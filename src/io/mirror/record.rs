//! Remembers that two files were found equal, in a small text file for each pair.
//!
//! A record is never parsed. It vouches only if it is, byte for byte, what would be written for the two files as they
//! are now. So one that is damaged, out of date or of another version only means comparing again.

use std::io;
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::checkpoint::SourceFile;
use crate::sys::file::{FileStatus, create_private_folder, is_only_ours, open_private_file, write_all_at};
use crate::text::{hex, read_bounded};

const FIRST_LINE: &str = "understage mirror record 1";

pub(super) struct Record {
    /// It follows from the two paths, so a newer record replaces an older one.
    name: String,
    text: String,
}

impl Record {
    pub fn new(files: [&SourceFile; 2]) -> Self {
        Self::of(files.map(|file| (&*file.resolved, file.status)))
    }

    fn of(mut files: [(&Path, FileStatus); 2]) -> Self {
        files.sort_by_key(|&(path, _)| path);
        let digest = |bytes: &[u8]| hex(&Sha256::digest(bytes));
        let places = files.map(|(path, _)| digest(path.as_os_str().as_encoded_bytes()));
        let mut text = format!("{FIRST_LINE}\n");
        // The path stands for the device, whose number may differ after a restart.
        for (place, (_, FileStatus { inode, size, mtime, ctime, .. })) in places.iter().zip(files) {
            let [mtime, ctime] = [mtime, ctime].map(|(seconds, nanos)| format!("{seconds}.{nanos:09}"));
            text += &format!("path-sha256 {place} inode {inode} size {size} mtime {mtime} ctime {ctime}\n");
        }
        Self { name: digest(places.concat().as_bytes()), text }
    }

    pub fn is_in(&self, folder: &Path) -> bool {
        let Ok(file) = open_private_file(&folder.join(&self.name), false) else { return false };
        is_only_ours(&file)
            && read_bounded(file, self.text.len() as u64).is_ok_and(|found| found == self.text.as_bytes())
    }

    pub fn write_to(&self, folder: &Path) -> io::Result<()> {
        create_private_folder(folder)?;
        let path = folder.join(&self.name);
        // What is there may be a link, or open to others.
        let _ = std::fs::remove_file(&path);
        write_all_at(&open_private_file(&path, true)?, self.text.as_bytes(), 0)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::sys::file::Attributes;

    const SAMPLE: &[u8] = include_bytes!("../../../tests/samples/mirror-record-1.txt");

    fn record(change: fn(&mut FileStatus)) -> Record {
        let attributes = Attributes { mode: 0, owner: 0, group: 0, links: 1 };
        let original = FileStatus { device: 1, inode: 2, size: 3, mtime: (4, 5), ctime: (6, 7), attributes };
        let mut mirror = FileStatus { device: 8, inode: 9, ctime: (10, 11), ..original };
        change(&mut mirror);
        Record::of([(Path::new("/b/model.gguf"), mirror), (Path::new("/a/model.gguf"), original)])
    }

    #[test]
    fn only_the_whole_and_private_record_of_the_same_files_vouches() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, same) = (&folder.path().join("new"), record(|_| {}));
        same.write_to(folder).unwrap();
        let path = folder.join(&same.name);
        assert_eq!(fs::read(&path).unwrap(), SAMPLE);
        assert_eq!([folder, &path].map(|path| path.metadata().unwrap().permissions().mode() & 0o77), [0, 0]);
        assert!(same.is_in(folder) && record(|status| status.device += 1).is_in(folder));
        let changes: [fn(&mut FileStatus); 4] =
            [|now| now.inode += 1, |now| now.size += 1, |now| now.mtime.1 += 1, |now| now.ctime.1 += 1];
        assert!(changes.into_iter().all(|change| !record(change).is_in(folder)));

        fs::set_permissions(&path, PermissionsExt::from_mode(0o666)).unwrap();
        assert!(!same.is_in(folder));
        same.write_to(folder).unwrap();
        assert!(same.is_in(folder));
        for at in 0..SAMPLE.len() {
            let mut flipped = SAMPLE.to_vec();
            flipped[at] ^= 1;
            for damaged in [&flipped, &SAMPLE[..at], &[SAMPLE, &SAMPLE[at..]].concat()] {
                fs::write(&path, damaged).unwrap();
                assert!(!same.is_in(folder));
            }
        }
    }
}
