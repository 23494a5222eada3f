//! How much host memory this process could still take, by the kernel's and its cgroups' accounts.

use std::path::{Component, Path, PathBuf};

use procfs_core::process::MountInfo;
use procfs_core::{ProcessCGroup, ProcessCGroups};

use super::proc::{self, counter, read};

/// Version 1 spells "no limit" as a number near 2^63.
const UNLIMITED: u64 = 1 << 62;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Available {
    pub bytes: u64,
    /// What sets the figure, for messages.
    pub source: String,
}

/// The tightest of MemAvailable and every cgroup's headroom, or `None` if none of them is known.
pub(crate) fn available_host_memory() -> Option<Available> {
    Gauge::find().available()
}

/// The files that say how much memory there is. Finding them takes far longer than reading them.
pub(crate) struct Gauge {
    meminfo: PathBuf,
    /// The NUMA nodes that have no CPUs. On Grace Hopper those are the GPU's memory.
    other_nodes: Vec<PathBuf>,
    /// This process's cgroup and its ancestors, where they have a limit.
    cgroups: Vec<Cgroup>,
    machine_bytes: u64,
}

struct Cgroup {
    version: Version,
    folder: PathBuf,
    name: PathBuf,
    limit: u64,
}

impl Gauge {
    pub fn find() -> Self {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Self {
        let memberships =
            proc::parse(root.join("proc/self/cgroup")).map_or(Vec::new(), |ProcessCGroups(all)| all);
        let hierarchies = proc::mounts(root).into_iter().filter_map(Mount::of);
        let nodes = std::fs::read_dir(root.join("sys/devices/system/node")).into_iter().flatten().flatten();
        let meminfo = root.join("proc/meminfo");
        Self {
            machine_bytes: counter(&read(&meminfo), "MemTotal:")
                .map_or(UNLIMITED, |kib| kib.saturating_mul(1024)),
            meminfo,
            other_nodes: nodes
                .map(|node| node.path())
                .filter(|node| read(node.join("cpulist")) == "\n")
                .collect(),
            cgroups: hierarchies.flat_map(|mount| mount.limited_cgroups(root, &memberships)).collect(),
        }
    }

    /// The most that this process could ever have.
    pub fn capacity(&self) -> u64 {
        self.cgroups.iter().map(|cgroup| cgroup.limit).fold(self.machine_bytes, u64::min)
    }

    pub fn is_confined(&self) -> bool {
        self.capacity() < self.machine_bytes
    }

    /// See [`available_host_memory`].
    pub fn available(&self) -> Option<Available> {
        let headrooms = self.cgroups.iter().filter_map(|Cgroup { version, folder, name, .. }| {
            let (_, bytes) = version.limit_and_headroom(folder)?;
            Some(Available { bytes, source: format!("the headroom of cgroup {}", name.display()) })
        });
        self.system_available().into_iter().chain(headrooms).min_by_key(|available| available.bytes)
    }

    /// MemAvailable, less the share of the nodes that have no CPUs.
    fn system_available(&self) -> Option<Available> {
        let all_kib = counter(&read(&self.meminfo), "MemAvailable:")?;
        let other_kib: u64 = self.other_nodes.iter().map(|node| node_available_kib(node)).sum();
        let source =
            if other_kib == 0 { "MemAvailable" } else { "MemAvailable on the NUMA nodes that have CPUs" };
        Some(Available {
            bytes: all_kib.saturating_sub(other_kib).saturating_mul(1024),
            source: source.into(),
        })
    }
}

/// What a node adds to MemAvailable, at most: its free memory, and the caches that could be freed.
fn node_available_kib(node: &Path) -> u64 {
    let meminfo = read(node.join("meminfo"));
    // Each line starts with "Node" and its number.
    let lines: Vec<&str> = meminfo.lines().filter_map(|line| line.splitn(3, ' ').nth(2)).collect();
    let counters = lines.join("\n");
    let names = ["MemFree:", "Active(file):", "Inactive(file):", "SReclaimable:"];
    names.into_iter().filter_map(|name| counter(&counters, name)).sum()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Version {
    V1,
    V2,
}

impl Version {
    fn own_cgroup(self, memberships: &[ProcessCGroup]) -> Option<&Path> {
        let own = memberships.iter().find(|group| match self {
            Self::V1 => group.controllers.iter().any(|name| name == "memory"),
            Self::V2 => group.controllers.is_empty(),
        });
        own.map(|group| Path::new(&group.pathname))
    }

    /// The limit of the cgroup in `folder`, and that less what it holds and could not give back.
    fn limit_and_headroom(self, folder: &Path) -> Option<(u64, u64)> {
        let number = |name: &str| read(folder.join(name)).trim().parse::<u64>().ok();
        let stat = read(folder.join("memory.stat"));
        // The kernel keeps shmem and locked pages off the two file lists.
        let (limits, usage, file_lists) = match self {
            Self::V1 => (
                // The second also covers ancestors that a container hides.
                [number("memory.limit_in_bytes"), counter(&stat, "hierarchical_memory_limit")],
                number("memory.usage_in_bytes"),
                ["total_active_file", "total_inactive_file"],
            ),
            Self::V2 => (
                [number("memory.max"), number("memory.high")],
                number("memory.current"),
                ["active_file", "inactive_file"],
            ),
        };
        let limit = limits.into_iter().flatten().min().filter(|&limit| limit < UNLIMITED)?;
        let reclaimable = file_lists.into_iter().filter_map(|name| counter(&stat, name));
        Some((limit, limit.saturating_sub(reclaimable.fold(usage.unwrap_or(0), u64::saturating_sub))))
    }
}

/// A mounted cgroup hierarchy that may limit memory.
struct Mount {
    version: Version,
    /// The cgroup that appears at `point`. In a container it is often not the hierarchy's root.
    top: PathBuf,
    point: PathBuf,
}

impl Mount {
    fn of(mount: MountInfo) -> Option<Self> {
        let version = match &*mount.fs_type {
            "cgroup2" => Version::V2,
            "cgroup" if mount.super_options.contains_key("memory") => Version::V1,
            _ => return None,
        };
        Some(Self { version, top: mount.root.into(), point: mount.mount_point })
    }

    /// This process's cgroup, relative to `top`, if the mount shows it.
    fn relative_path<'a>(&self, memberships: &'a [ProcessCGroup]) -> Option<&'a Path> {
        let relative_path = self.version.own_cgroup(memberships)?.strip_prefix(&self.top).ok()?;
        // A cgroup outside our namespace is written with "..".
        relative_path.components().all(|part| part != Component::ParentDir).then_some(relative_path)
    }

    fn limited_cgroups(&self, root: &Path, memberships: &[ProcessCGroup]) -> Vec<Cgroup> {
        let point = root.join(self.point.strip_prefix("/").unwrap_or(&self.point));
        let ancestors = self.relative_path(memberships).into_iter().flat_map(Path::ancestors).enumerate();
        ancestors
            .filter_map(|(depth, relative_path)| {
                let folder = point.join(relative_path);
                // Older kernels let a version 1 cgroup leave its children out of its account.
                if depth > 0 && read(folder.join("memory.use_hierarchy")).trim() == "0" {
                    return None;
                }
                let name: PathBuf = self.top.components().chain(relative_path.components()).collect();
                let (limit, _) = self.version.limit_and_headroom(&folder)?;
                Some(Cgroup { version: self.version, folder, name, limit })
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMINFO: (&str, &str) =
        ("proc/meminfo", "MemTotal: 99 kB\nMemFree: 1 kB\nMemAvailable:    10 kB\n");
    const V2_MOUNT: (&str, &str) = (
        "proc/self/mountinfo",
        "21 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 21 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
    );

    fn available(files: &[(&str, &str)]) -> Option<(u64, String)> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        Gauge::under(root.path()).available().map(|found| (found.bytes, found.source))
    }

    fn headroom(bytes: u64, cgroup: &str) -> Option<(u64, String)> {
        Some((bytes, format!("the headroom of cgroup {cgroup}")))
    }

    #[test]
    fn unknown_and_unlimited_set_no_figure() {
        let unlimited = [V2_MOUNT, ("proc/self/cgroup", "0::/a\n"), ("cg/a/memory.max", "max\n")];
        assert_eq!(available(&[]), None);
        assert_eq!(available(&unlimited), None);
        assert_eq!(
            available(&[("proc/meminfo", "MemAvailable: lots\n"), ("proc/self/mountinfo", " - cgroup2")]),
            None
        );
    }

    #[test]
    fn the_memory_of_a_node_without_cpus_is_not_the_hosts() {
        let grace_hopper = [
            ("proc/meminfo", "MemAvailable:    580 kB\n"),
            ("sys/devices/system/node/has_cpu", "0\n"),
            ("sys/devices/system/node/node0/cpulist", "0-71\n"),
            ("sys/devices/system/node/node0/meminfo", "Node 0 MemFree:   484 kB\n"),
            ("sys/devices/system/node/node1/cpulist", "\n"),
            (
                "sys/devices/system/node/node1/meminfo",
                "Node 1 MemTotal:  97 kB\nNode 1 MemFree:   90 kB\nNode 1 Inactive(file):  6 kB\n",
            ),
        ];
        assert_eq!(available(&grace_hopper[..4]), Some((580 << 10, "MemAvailable".into())));
        let source = "MemAvailable on the NUMA nodes that have CPUs";
        assert_eq!(available(&grace_hopper), Some((484 << 10, source.into())));
    }

    #[test]
    fn the_tighter_of_the_system_and_the_cgroup_is_taken() {
        let under = |limit| {
            available(&[MEMINFO, V2_MOUNT, ("proc/self/cgroup", "0::/a\n"), ("cg/a/memory.max", limit)])
        };
        assert_eq!(under("10241\n"), Some((10240, "MemAvailable".into())));
        assert_eq!(under("10239\n"), headroom(10239, "/a"));
    }

    #[test]
    fn file_cache_is_free_but_shmem_and_locked_pages_are_not() {
        let stat = "anon 100\nfile 800\nshmem 200\nunevictable 100\ninactive_file 300\nactive_file 200\n";
        let files = [
            V2_MOUNT,
            ("proc/self/cgroup", "0::/a\n"),
            ("cg/a/memory.max", "1000\n"),
            ("cg/a/memory.current", "900\n"),
            ("cg/a/memory.stat", stat),
        ];
        assert_eq!(available(&files), headroom(600, "/a"));
    }

    #[test]
    fn an_ancestor_that_siblings_have_filled_past_its_high_mark_leaves_nothing() {
        let files = [
            V2_MOUNT,
            ("proc/self/cgroup", "0::/a/b:c/d\n"),
            ("cg/a/b:c/d/memory.max", "500\n"),
            ("cg/a/memory.max", "9000\n"),
            ("cg/a/memory.high", "2000\n"),
            ("cg/a/memory.current", "2100\n"),
        ];
        assert_eq!(available(&files[..3]), headroom(500, "/a/b:c/d"));
        assert_eq!(available(&files), headroom(0, "/a"));
    }

    #[test]
    fn a_namespace_root_limits_only_what_is_inside_it() {
        let inside =
            |cgroup| available(&[V2_MOUNT, ("proc/self/cgroup", cgroup), ("cg/memory.max", "700\n")]);
        assert_eq!(inside("0::/\n"), headroom(700, "/"));
        assert_eq!(inside("0::/../other\n"), None);
    }

    #[test]
    fn a_version_1_container_sees_its_cgroup_at_the_mount_point() {
        let mounts = "31 21 0:27 /pods/x /cpu rw - cgroup cgroup rw,cpu\n\
                      32 21 0:28 /pods/x /my\\040cg rw master:9 - cgroup cgroup rw,memory\n\
                      33 21 0:28 /pods/y /cpu rw - cgroup cgroup rw,memory\n\
                      34 21 0:29 / /unified rw - cgroup2 cgroup2 rw\n";
        let under = |stat| {
            available(&[
                ("proc/self/mountinfo", mounts),
                ("proc/self/cgroup", "5:cpu:/pods/y\n4:memory:/pods/x\n0::/\n"),
                ("cpu/memory.limit_in_bytes", "1\n"),
                ("my cg/memory.limit_in_bytes", "9223372036854771712\n"),
                ("my cg/memory.usage_in_bytes", "600\n"),
                ("my cg/memory.stat", stat),
            ])
        };
        assert_eq!(under("hierarchical_memory_limit 9223372036854771712\n"), None);
        assert_eq!(
            under(
                "active_file 1\nhierarchical_memory_limit 1000\ntotal_inactive_file 30\ntotal_active_file 20\n"
            ),
            headroom(450, "/pods/x")
        );
    }

    #[test]
    fn a_version_1_ancestor_counts_only_if_it_accounts_for_its_children() {
        let with_hierarchy = |flag| {
            available(&[
                ("proc/self/mountinfo", "32 21 0:28 / /cg rw - cgroup cgroup rw,cpu,memory\n"),
                ("proc/self/cgroup", "4:cpu,memory:/a/b\n"),
                ("cg/a/b/memory.limit_in_bytes", "800\n"),
                ("cg/a/b/memory.use_hierarchy", flag),
                ("cg/a/memory.limit_in_bytes", "300\n"),
                ("cg/a/memory.use_hierarchy", flag),
            ])
        };
        assert_eq!(with_hierarchy("1\n"), headroom(300, "/a"));
        assert_eq!(with_hierarchy("0\n"), headroom(800, "/a/b"));
    }
}
