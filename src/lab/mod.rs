//! What measurements need of the insides: baselines, probes of the machine, and single stages.
