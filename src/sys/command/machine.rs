//! Facts about this machine, for `doctor` and `bench`. Each is `None` where the system does not tell.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::statvfs::statvfs;
use procfs_core::CpuInfo;

pub use super::bare_ring::io_uring_refusal;
use crate::sys::available::{Gauge, available_host_memory};
use crate::sys::topology::{block_device_path, cpus_by_node, node_of_device, pci_device_path};
use crate::sys::{Mapping, proc};

/// Where transparent huge pages are turned on.
pub const HUGE_PAGE_SWITCH: &str = "/sys/kernel/mm/transparent_hugepage/enabled";

/// The processor's name. ARM's kernel gives only a number.
pub fn processor() -> Option<String> {
    let info: CpuInfo = proc::parse("/proc/cpuinfo")?;
    let by_number = || Some(format!("{} part {}", std::env::consts::ARCH, info.get_field(0, "CPU part")?));
    info.model_name(0).map(str::to_owned).or_else(by_number)
}

/// The kernel's version.
pub fn kernel() -> Option<String> {
    line("/proc/sys/kernel/osrelease")
}

/// How many cores the affinity mask allows.
pub fn permitted_cores() -> usize {
    cpus_by_node().values().map(Vec::len).sum()
}

/// Whether an administrator has turned io_uring off.
pub fn is_io_uring_disabled() -> bool {
    line("/proc/sys/kernel/io_uring_disabled").is_some_and(|value| value != "0")
}

/// `always`, `madvise` or `never`.
pub fn huge_page_mode() -> Option<String> {
    selected(HUGE_PAGE_SWITCH)
}

/// The bytes that this process could still allocate, and the name of what limits them.
pub fn available_memory() -> Option<(u64, String)> {
    available_host_memory().map(|available| (available.bytes, available.source))
}

/// The machine's memory, or the tightest limit of this process's cgroups if that is less.
pub fn memory_capacity() -> u64 {
    Gauge::find().capacity()
}

/// How many bytes this process may lock, or `None` if there is no limit.
pub fn lockable_bytes() -> Option<u64> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok().filter(|&(soft, _)| soft != RLIM_INFINITY)?;
    // CAP_IPC_LOCK lifts the limit, so try to lock more than it allows. The pages are never touched, so
    // trying costs no memory.
    let beyond = Mapping::new(limit.saturating_add(1 << 20) as usize).and_then(|pages| pages.lock());
    beyond.is_err().then_some(limit)
}

/// The NUMA nodes, such as `0-1`.
pub fn online_nodes() -> Option<String> {
    line("/sys/devices/system/node/online")
}

/// The NUMA node of the PCI device at this address.
pub fn node_of_pci_device(address: &str) -> Option<usize> {
    node_of_device(&pci_device_path(address))
}

/// The NUMA node of the drive that holds a file.
pub fn node_of_drive(file: &Path) -> Option<usize> {
    node_of_device(&drive_folder(file)?)
}

/// The I/O scheduler of the drive that holds a file, and where it is chosen.
pub fn io_scheduler(file: &Path) -> Option<(String, PathBuf)> {
    let switch = drive_folder(file)?.join("queue/scheduler");
    Some((selected(&switch)?, switch))
}

/// The type of the file system that holds a file, and where it is mounted.
pub fn file_system(file: &Path) -> Option<(String, PathBuf)> {
    file_system_under(Path::new("/"), &file.canonicalize().ok()?)
}

fn file_system_under(root: &Path, file: &Path) -> Option<(String, PathBuf)> {
    let mounts = proc::mounts(root).into_iter().filter(|mount| file.starts_with(&mount.mount_point));
    // Of several mounts on one point, the last is on top.
    let mount = mounts.max_by_key(|mount| mount.mount_point.as_os_str().len())?;
    Some((mount.fs_type, mount.mount_point))
}

/// How many more bytes can be written in a folder. Some file systems report no size at all.
pub fn free_disk_bytes(folder: &Path) -> Option<u64> {
    let disk = statvfs(folder).ok().filter(|disk| disk.blocks() > 0)?;
    Some(disk.blocks_available() * disk.fragment_size())
}

/// The sysfs folder of the drive that holds a file. For a partition, that of its whole drive.
fn drive_folder(file: &Path) -> Option<PathBuf> {
    let folder = block_device_path(file.metadata().ok()?.dev()).canonicalize().ok()?;
    folder.ancestors().take(2).find(|folder| folder.join("queue").is_dir()).map(Into::into)
}

fn line(path: impl AsRef<Path>) -> Option<String> {
    Some(proc::read(path).trim().to_owned()).filter(|line| !line.is_empty())
}

/// The word in brackets, as in `always [madvise] never`.
fn selected(path: impl AsRef<Path>) -> Option<String> {
    let choices = line(path)?;
    Some(choices.split(['[', ']']).nth(1).unwrap_or(&choices).to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deepest_and_latest_mount_decides() {
        let root = tempfile::tempdir().unwrap();
        let mounts = "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n\
                      21 20 8:2 / /my\\040models rw shared:1 - xfs /dev/sda2 rw\n\
                      22 21 0:9 / /my\\040models rw - zfs tank/models rw\n";
        std::fs::create_dir_all(root.path().join("proc/self")).unwrap();
        std::fs::write(root.path().join("proc/self/mountinfo"), mounts).unwrap();
        let under = |file| file_system_under(root.path(), Path::new(file)).unwrap();
        assert_eq!(under("/my models/qwen"), ("zfs".into(), "/my models".into()));
        assert_eq!(under("/my models2/qwen"), ("ext4".into(), "/".into()));
    }
}
