//! Chooses a NUMA node, and binds threads to it within the inherited affinity mask.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::stat::{major, minor};
use nix::unistd::Pid;

use crate::config::Pin;
use crate::error::{Result, error};

/// The CPUs that this thread may use, by node.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Machine(BTreeMap<usize, Vec<usize>>);

impl Machine {
    pub fn detect() -> Self {
        let permitted: Vec<usize> =
            core_affinity::get_core_ids().into_iter().flatten().map(|core| core.id).collect();
        #[cfg(feature = "hwloc")]
        if let Some(nodes) = hwloc_nodes() {
            return Self::new(&nodes, &permitted);
        }
        Self::new(&sysfs_nodes(Path::new("/sys/devices/system/node")), &permitted)
    }

    /// A CPU that `node_of` lacks is on node 0, as on a kernel without NUMA.
    fn new(node_of: &BTreeMap<usize, usize>, permitted: &[usize]) -> Self {
        let mut nodes = BTreeMap::<usize, Vec<usize>>::new();
        for &cpu in permitted {
            nodes.entry(node_of.get(&cpu).copied().unwrap_or(0)).or_default().push(cpu);
        }
        Self(nodes)
    }

    /// The node asked for, else the one nearest the hardware, else the one with most CPUs.
    pub fn place(&self, asked: Option<usize>, nearest: Option<usize>) -> Result<Placement> {
        if let Some(node) = asked.filter(|node| !self.0.contains_key(node)) {
            let known: Vec<_> = self.0.keys().collect();
            return Err(error!(
                Config,
                "memory.numa_node is {node}, but this process may run only on nodes {known:?}"
            ));
        }
        let largest = self.0.iter().rev().max_by_key(|(_, cpus)| cpus.len()).map(|(&node, _)| node);
        let node = asked.or(nearest.filter(|node| self.0.contains_key(node))).or(largest).unwrap_or(0);
        // With one node there is nothing to gain, and containers often deny the call.
        let binds_memory = asked.is_some() || self.0.len() > 1;
        Ok(Placement { node, binds_memory, cpus: self.0.get(&node).cloned().unwrap_or_default() })
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Placement {
    pub node: usize,
    pub binds_memory: bool,
    cpus: Vec<usize>,
}

impl Placement {
    /// Threads that are pinned to cores take them in turn, by `index`.
    pub fn pin_current_thread(&self, pin: Pin, index: usize) -> Result<(), String> {
        match pin {
            Pin::None => Ok(()),
            _ if self.cpus.is_empty() => Err("the affinity mask cannot be read".into()),
            Pin::Core => {
                let id = self.cpus[index % self.cpus.len()];
                let pinned = core_affinity::set_for_current(core_affinity::CoreId { id });
                pinned.then_some(()).ok_or_else(|| format!("the kernel refused CPU {id}"))
            }
            Pin::Node => {
                let mut set = CpuSet::new();
                let filled = self.cpus.iter().try_for_each(|&cpu| set.set(cpu));
                filled
                    .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
                    .map_err(|cause| cause.to_string())
            }
        }
    }
}

/// The sysfs folder of the block device with this number.
pub(crate) fn block_device_path(device: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", major(device), minor(device)).into()
}

/// The node of a device in sysfs: that of the nearest ancestor with one or, for a RAID or mapped
/// volume, that of a member.
pub(crate) fn node_of_device(path: &Path) -> Option<usize> {
    let path = path.canonicalize().ok()?;
    let own = path
        .ancestors()
        .find_map(|folder| fs::read_to_string(folder.join("numa_node")).ok()?.trim().parse().ok());
    own.or_else(|| {
        fs::read_dir(path.join("slaves")).ok()?.flatten().find_map(|member| node_of_device(&member.path()))
    })
}

/// Each CPU's node, from the `node*/cpu*` links.
fn sysfs_nodes(root: &Path) -> BTreeMap<usize, usize> {
    fn numbered(folder: &Path, prefix: &'static str) -> impl Iterator<Item = (usize, PathBuf)> + use<> {
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(move |entry| {
            Some((entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()?, entry.path()))
        })
    }
    numbered(root, "node")
        .flat_map(|(node, path)| numbered(&path, "cpu").map(move |(cpu, _)| (cpu, node)))
        .collect()
}

/// Each CPU's node, from hwloc. Listing the nodes themselves panics in hwloc2, so it walks the CPUs.
#[cfg(feature = "hwloc")]
fn hwloc_nodes() -> Option<BTreeMap<usize, usize>> {
    let topology = hwloc2::Topology::new()?;
    let cpus = topology.objects_with_type(&hwloc2::ObjectType::PU).ok()?;
    cpus.into_iter()
        .map(|cpu| Some((cpu.os_index() as usize, usize::try_from(cpu.nodeset()?.first()).ok()?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_nodes(permitted: &[usize]) -> Machine {
        let root = tempfile::tempdir().unwrap();
        for path in
            ["node0/cpu0", "node0/cpu1", "node0/cpulist", "node2/cpu2", "node2/cpu10", "node2/cpu3", "power"]
        {
            fs::create_dir_all(root.path().join(path)).unwrap();
        }
        Machine::new(&sysfs_nodes(root.path()), permitted)
    }

    #[test]
    fn placement_follows_the_hardware_within_the_mask() {
        let machine = two_nodes(&[1, 2, 10]);
        assert_eq!(machine.place(None, Some(0)).unwrap().cpus, [1]);
        assert_eq!(machine.place(None, None).unwrap().cpus, [2, 10]);
        assert_eq!(machine.place(Some(2), Some(0)).unwrap().node, 2);
        assert!(machine.place(None, None).unwrap().binds_memory);
        assert_eq!(two_nodes(&[0]).place(None, Some(2)).unwrap().cpus, [0]);
        let refusal = machine.place(Some(1), None).unwrap_err().to_string();
        assert_eq!(refusal, "memory.numa_node is 1, but this process may run only on nodes [0, 2]");
    }

    #[test]
    fn a_volume_is_on_the_node_of_its_drive() {
        let root = tempfile::tempdir().unwrap();
        let (partition, volume) =
            (root.path().join("pci/nvme0/nvme0n1/p1"), root.path().join("virtual/dm-0"));
        fs::create_dir_all(&partition).unwrap();
        fs::create_dir_all(volume.join("slaves")).unwrap();
        std::os::unix::fs::symlink(&partition, volume.join("slaves/p1")).unwrap();
        fs::write(root.path().join("pci/numa_node"), "-1\n").unwrap();
        assert_eq!(node_of_device(&volume), None);
        fs::write(root.path().join("pci/numa_node"), "3\n").unwrap();
        assert_eq!(node_of_device(&volume), Some(3));
    }

    #[test]
    fn a_pinned_thread_keeps_one_core() {
        let placement = Machine::detect().place(None, None).unwrap();
        let last = placement.cpus.len() - 1;
        let pinned = std::thread::spawn(move || {
            placement.pin_current_thread(Pin::Core, last).unwrap();
            (core_affinity::get_core_ids().unwrap(), placement.cpus[last])
        });
        let (cores, id) = pinned.join().unwrap();
        assert_eq!(cores, [core_affinity::CoreId { id }]);
    }

    #[cfg(feature = "hwloc")]
    #[test]
    fn hwloc_agrees_with_sysfs() {
        let through_hwloc = hwloc_nodes().unwrap();
        let cpus: Vec<usize> = through_hwloc.keys().copied().collect();
        assert!(!cpus.is_empty());
        let through_sysfs = sysfs_nodes(Path::new("/sys/devices/system/node"));
        assert_eq!(Machine::new(&through_hwloc, &cpus), Machine::new(&through_sysfs, &cpus));
    }
}
