//! What limits a model's speed, in plain words.

use std::collections::BTreeMap;

use bytesize::{ByteSize, MIB};

use super::ledger::{Account, Phase, Work};
use super::reuse::missed_share;
use super::share::ExpertShare;

/// The disk is the limit from this share of the time stalled, and a part of it from the second.
const DISK_SHARE: f64 = 0.5;
const PARTLY_SHARE: f64 = 0.2;
/// The memory that is named is the least power of two that gives the first. Less than the second is not worth naming.
const WANTED_GAIN: f64 = 1.3;
const LEAST_GAIN: f64 = 1.1;

/// It speaks of generation, and of prompts if they have taken longer. It is `None` until there has been some work.
pub(super) fn verdict(accounts: &BTreeMap<Phase, Account>, share: &ExpertShare) -> Option<String> {
    let generating = accounts.get(&Phase::Generation).map_or(0.0, |account| account.total.seconds);
    let sentences: Vec<String> = accounts
        .iter()
        .filter(|(_, account)| account.total.seconds > 0.0 && account.total.seconds >= generating)
        .map(|(&phase, account)| sentence(phase, &account.recent, share))
        .collect();
    (!sentences.is_empty()).then(|| sentences.join("; "))
}

fn sentence(phase: Phase, work: &Work, share: &ExpertShare) -> String {
    let subject = match phase {
        Phase::Prompts => "prompts are",
        Phase::Generation => "generation is",
        Phase::Mixed => "the model is",
    };
    let limit = match work.stalled_share() {
        DISK_SHARE.. => "the disk",
        PARTLY_SHARE.. => "computing, and partly by the disk",
        _ => return format!("{subject} limited by computing"),
    };
    // A prompt reads most experts once, whatever was used before, so the curve of reuse says nothing about it.
    if phase != Phase::Generation || work.expert_misses == 0 {
        return format!("{subject} limited by {limit}");
    }
    // A miss that evicted nothing would have been a miss with any amount of memory.
    let avoidable = (work.expert_evictions as f64 / work.expert_misses as f64).min(1.0);
    if avoidable < 0.5 {
        return format!("{subject} limited by {limit} while memory is still filling");
    }
    match more_memory(share, avoidable * work.stalled_share()) {
        Some((bytes, gain)) => {
            let size = ByteSize(bytes).to_string().replace(".0 ", " ");
            format!("{subject} limited by {limit}: {size} more would give about {gain:.1} times the speed")
        }
        None => format!("{subject} limited by {limit}"),
    }
}

/// Some more bytes for experts, and the speed that they would give. `stalled` is the share of the time that they could
/// save. It is taken to shrink as the misses of typical routing do.
fn more_memory(share: &ExpertShare, stalled: f64) -> Option<(u64, f64)> {
    let held = share.host_expert_bytes + share.device_expert_bytes;
    let rest = share.expert_bytes.checked_sub(held).filter(|&rest| rest > 0)?;
    let part = |bytes: u64| bytes as f64 / share.expert_bytes as f64;
    let missed = |more: u64| missed_share(part(held + more), part(share.token_expert_bytes));
    // Some computing is always left.
    let gain = |more: u64| 1.0 / (1.0 - stalled.min(0.95) * (1.0 - missed(more) / missed(0)));
    let mut sizes = (MIB.ilog2()..u64::BITS).map(|power| 1 << power).take_while(|&size| size < rest);
    let bytes = sizes.find(|&size| gain(size) >= WANTED_GAIN).unwrap_or(rest);
    Some((bytes, gain(bytes))).filter(|&(_, gain)| gain >= LEAST_GAIN)
}

#[cfg(test)]
mod tests {
    use bytesize::GIB;

    use super::*;

    fn judge(phases: &[(Phase, f64, f64)], expert_evictions: u64) -> Option<String> {
        let account = |&(phase, seconds, stalled_seconds)| {
            let work =
                Work { seconds, stalled_seconds, expert_misses: 100, expert_evictions, ..Work::default() };
            (phase, Account { total: work, recent: work })
        };
        let share = ExpertShare {
            expert_bytes: 64 * GIB,
            host_expert_bytes: 16 * GIB,
            device_expert_bytes: 0,
            token_expert_bytes: 2 * GIB,
        };
        verdict(&phases.iter().map(account).collect(), &share)
    }

    #[test]
    fn it_names_the_limit_and_what_memory_would_give() {
        let generating =
            |stalled, evictions| judge(&[(Phase::Generation, 10.0, stalled)], evictions).unwrap();
        // With 24 GiB the misses fall to (40 / 48) ^ 2.19 = 0.67 of those with 16, and 1 / (0.2 + 0.8 * 0.67) is 1.36.
        assert_eq!(
            generating(8.0, 100),
            "generation is limited by the disk: 8 GiB more would give about 1.4 times the speed"
        );
        assert_eq!(
            generating(2.1, 100),
            "generation is limited by computing, and partly by the disk: 48 GiB more would give about 1.3 times the speed"
        );
        assert_eq!(generating(1.0, 100), "generation is limited by computing");
        assert_eq!(generating(8.0, 0), "generation is limited by the disk while memory is still filling");
    }

    #[test]
    fn it_speaks_of_prompts_if_they_took_longer() {
        let with_prompts =
            |seconds| judge(&[(Phase::Prompts, seconds, seconds), (Phase::Generation, 5.0, 0.0)], 0);
        assert_eq!(with_prompts(4.0).unwrap(), "generation is limited by computing");
        assert_eq!(
            with_prompts(6.0).unwrap(),
            "prompts are limited by the disk; generation is limited by computing"
        );
        assert_eq!(judge(&[], 0), None);
    }
}
