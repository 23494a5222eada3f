//! Chooses the NUMA node for an engine's threads and memory, within the inherited affinity mask.

use crate::config::AffinityScope;
use crate::error::{Result, error};
use crate::sys::affinity::Affinity;
use crate::sys::topology::CpusByNode;

#[derive(Debug, Clone)]
pub(crate) struct Placement {
    pub node: usize,
    /// Whether memory is to be taken from that node.
    pub binds_memory: bool,
    cpus: Vec<usize>,
}

impl Placement {
    /// The node that is configured, else the one nearest the hardware, else the one with most CPUs.
    pub fn choose(nodes: &CpusByNode, configured: Option<usize>, nearest: Option<usize>) -> Result<Self> {
        if let Some(node) = configured
            && !nodes.contains_key(&node)
        {
            let known: Vec<_> = nodes.keys().collect();
            return Err(error!(
                Config,
                "memory.numa_node is {node}, but this process may run only on nodes {known:?}"
            ));
        }
        let nearest = nearest.filter(|node| nodes.contains_key(node));
        // Reversed, so that the lowest node wins a tie.
        let largest = nodes.iter().rev().max_by_key(|(_, cpus)| cpus.len()).map(|(&node, _)| node);
        let node = configured.or(nearest).or(largest).unwrap_or(0);
        // With one node there is nothing to gain, and containers often deny the call.
        let binds_memory = configured.is_some() || nodes.len() > 1;
        Ok(Self { node, binds_memory, cpus: nodes.get(&node).cloned().unwrap_or_default() })
    }

    /// The CPUs for a pipeline's thread with this index. Threads that want one core each take the node's
    /// cores in turn, and pass over those that another engine has taken.
    pub fn affinity(&self, scope: AffinityScope, thread: usize) -> Affinity {
        match scope {
            AffinityScope::None => Affinity::Inherited,
            AffinityScope::Core if !self.cpus.is_empty() => {
                let mut cpus = self.cpus.clone();
                cpus.rotate_left(thread % self.cpus.len());
                Affinity::OneOf(cpus)
            }
            AffinityScope::Core | AffinityScope::Node => self.whole_node(),
        }
    }

    pub fn whole_node(&self) -> Affinity {
        Affinity::Cores(self.cpus.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placement_follows_the_hardware_within_the_mask() {
        let nodes = CpusByNode::from([(0, vec![1]), (2, vec![2, 10])]);
        let choose = |configured, nearest| Placement::choose(&nodes, configured, nearest);
        assert_eq!(choose(None, Some(0)).unwrap().cpus, [1]);
        assert_eq!(choose(None, None).unwrap().cpus, [2, 10]);
        assert_eq!(choose(None, Some(1)).unwrap().node, 2);
        assert_eq!(choose(Some(2), Some(0)).unwrap().node, 2);
        assert!(choose(None, None).unwrap().binds_memory);
        let refusal = choose(Some(1), None).unwrap_err().to_string();
        assert_eq!(refusal, "memory.numa_node is 1, but this process may run only on nodes [0, 2]");
    }

    #[test]
    fn threads_take_the_cores_in_turn() {
        let placement = Placement::choose(&CpusByNode::from([(0, vec![2, 10])]), None, None).unwrap();
        assert!(!placement.binds_memory);
        let cores = [0, 1, 2].map(|thread| placement.affinity(AffinityScope::Core, thread));
        assert_eq!(cores, [vec![2, 10], vec![10, 2], vec![2, 10]].map(Affinity::OneOf));
    }
}
