//! Binds a thread to CPUs.

use std::fs::File;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

/// The CPUs that a thread is to run on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Affinity {
    /// Those of the thread that started it.
    Inherited,
    /// One of these, which are not empty: the first that no other thread of any engine has, or else the first.
    OneOf(Vec<usize>),
    Cores(Vec<usize>),
}

/// Tells other engines, in any process, that a thread is bound to a CPU. It is an advisory lock on the CPU's
/// folder in sysfs, so it leaves no file behind and ends with the process.
pub(crate) struct CpuClaim(File);

impl CpuClaim {
    /// `None` if the CPU is claimed already, or if there is no sysfs.
    fn try_new(cpu: usize) -> Option<Self> {
        let folder = File::open(format!("/sys/devices/system/cpu/cpu{cpu}")).ok()?;
        folder.try_lock().ok()?;
        Some(Self(folder))
    }
}

impl Drop for CpuClaim {
    fn drop(&mut self) {
        // Closing alone would leave the lock to a forked child's copy of the descriptor.
        let _ = self.0.unlock();
    }
}

/// Binds this thread to some CPUs. The thread should keep the claim while it runs. The error says why binding
/// failed.
pub(crate) fn set_affinity(affinity: &Affinity) -> Result<Option<CpuClaim>, String> {
    match affinity {
        Affinity::Inherited => Ok(None),
        Affinity::OneOf(cpus) => {
            let claimed = cpus.iter().find_map(|&cpu| Some((cpu, CpuClaim::try_new(cpu)?)));
            let (free_cpu, claim) = claimed.unzip();
            let id = free_cpu.unwrap_or(cpus[0]);
            let is_bound = core_affinity::set_for_current(core_affinity::CoreId { id });
            if is_bound { Ok(claim) } else { Err(format!("the kernel refused CPU {id}")) }
        }
        Affinity::Cores(cpus) if cpus.is_empty() => Err("the affinity mask cannot be read".into()),
        Affinity::Cores(cpus) => {
            let mut set = CpuSet::new();
            for &cpu in cpus {
                set.set(cpu).map_err(|cause| cause.to_string())?;
            }
            sched_setaffinity(Pid::from_raw(0), &set).map_err(|cause| cause.to_string())?;
            Ok(None)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_is_bound_to_a_core_has_no_other() {
        let last = *core_affinity::get_core_ids().unwrap().last().unwrap();
        let bound = std::thread::spawn(move || {
            set_affinity(&Affinity::OneOf(vec![last.id])).unwrap();
            core_affinity::get_core_ids().unwrap()
        });
        assert_eq!(bound.join().unwrap(), [last]);
    }
}
