//! Which NUMA node each CPU and each device is on.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::stat::{major, minor};

/// The CPUs that this thread may use, by NUMA node.
pub(crate) type CpusByNode = BTreeMap<usize, Vec<usize>>;

pub(crate) fn cpus_by_node() -> CpusByNode {
    let permitted: Vec<usize> =
        core_affinity::get_core_ids().into_iter().flatten().map(|core| core.id).collect();
    #[cfg(feature = "hwloc")]
    if let Some(node_of) = hwloc_nodes() {
        return group_by_node(&node_of, &permitted);
    }
    group_by_node(&sysfs_nodes(Path::new("/sys/devices/system/node")), &permitted)
}

/// A CPU that `node_of` lacks is on node 0, as on a kernel without NUMA.
fn group_by_node(node_of: &BTreeMap<usize, usize>, cpus: &[usize]) -> CpusByNode {
    let mut nodes = CpusByNode::new();
    for &cpu in cpus {
        let node = node_of.get(&cpu).copied().unwrap_or(0);
        nodes.entry(node).or_default().push(cpu);
    }
    nodes
}

/// The sysfs folder of the PCI device at this address.
pub(crate) fn pci_device_path(address: &str) -> PathBuf {
    Path::new("/sys/bus/pci/devices").join(address)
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

    #[test]
    fn only_the_permitted_cpus_are_listed_under_their_nodes() {
        let root = tempfile::tempdir().unwrap();
        for path in
            ["node0/cpu0", "node0/cpu1", "node0/cpulist", "node2/cpu2", "node2/cpu10", "node2/cpu3", "power"]
        {
            fs::create_dir_all(root.path().join(path)).unwrap();
        }
        let nodes = group_by_node(&sysfs_nodes(root.path()), &[1, 2, 10, 11]);
        assert_eq!(nodes, CpusByNode::from([(0, vec![1, 11]), (2, vec![2, 10])]));
    }

    #[test]
    fn a_volume_is_on_the_node_of_its_drive() {
        let root = tempfile::tempdir().unwrap();
        let partition = root.path().join("pci/nvme0/nvme0n1/p1");
        let volume = root.path().join("virtual/dm-0");
        fs::create_dir_all(&partition).unwrap();
        fs::create_dir_all(volume.join("slaves")).unwrap();
        std::os::unix::fs::symlink(&partition, volume.join("slaves/p1")).unwrap();
        fs::write(root.path().join("pci/numa_node"), "-1\n").unwrap();
        assert_eq!(node_of_device(&volume), None);
        fs::write(root.path().join("pci/numa_node"), "3\n").unwrap();
        assert_eq!(node_of_device(&volume), Some(3));
    }

    #[cfg(feature = "hwloc")]
    #[test]
    fn hwloc_agrees_with_sysfs() {
        let through_hwloc = hwloc_nodes().unwrap();
        let cpus: Vec<usize> = through_hwloc.keys().copied().collect();
        assert!(!cpus.is_empty());
        let through_sysfs = sysfs_nodes(Path::new("/sys/devices/system/node"));
        assert_eq!(group_by_node(&through_hwloc, &cpus), group_by_node(&through_sysfs, &cpus));
    }
}
