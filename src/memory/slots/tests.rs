use super::*;

/// Scores that look random, and that change with the number of the bank's latest claim.
#[derive(Default)]
struct Shifting {
    claimed_at: [u32; 3],
    weights: [f32; 3],
}

impl Scores for Shifting {
    fn score(&self, Expert { bank, id }: Expert) -> f32 {
        ((id + self.claimed_at[bank]).wrapping_mul(2_654_435_761) >> 28) as f32
    }

    fn weight(&self, bank: usize) -> f32 {
        self.weights[bank]
    }
}

fn claim(table: &mut SlotTable, id: u32) -> Claim {
    table.claim(0, &[Expert { bank: 0, id }], false, &Shifting::default()).unwrap()
}

fn fill(table: &mut SlotTable, index: u32) {
    let planes = table.begin_fill(index, State::Reading);
    table.end_fill(index, planes, true);
}

/// One slot, whose expert 1 has been released on this many streams.
fn released_on_streams(streams: usize) -> SlotTable {
    let mut table = SlotTable::new(vec![vec![Buffer::from(vec![0])]], Spare::default());
    claim(&mut table, 1);
    fill(&mut table, 0);
    for _ in 0..streams {
        table.open_fence(0);
    }
    table.release(&[0]);
    table
}

#[test]
fn a_slot_drains_until_its_last_fence_closes() {
    let mut table = released_on_streams(2);
    assert_eq!(table.state(0), State::Ready);
    claim(&mut table, 2);
    for _ in 0..2 {
        assert_eq!(table.state(0), State::Draining);
        table.close_fence(0);
    }
    assert_eq!(table.state(0), State::Reserved);
}

#[test]
fn a_draining_slot_that_is_given_up_keeps_its_victim_and_its_fence() {
    let mut table = released_on_streams(1);
    let given_up = claim(&mut table, 2);
    table.give_up(&given_up);
    assert_eq!(table.slot_of(Expert { bank: 0, id: 1 }), Some(0));
    assert_eq!(table.state(0), State::Ready);
    claim(&mut table, 3);
    assert_eq!(table.state(0), State::Draining);
}

#[test]
fn a_slot_drains_until_a_read_that_nobody_wants_has_ended() {
    let mut table = SlotTable::new(vec![Vec::new()], Spare::default());
    let given_up = claim(&mut table, 1);
    let planes = table.begin_fill(0, State::Reading);
    table.give_up(&given_up);
    claim(&mut table, 2);
    assert_eq!(table.state(0), State::Draining);
    assert!(!table.end_fill(0, planes, true));
    assert_eq!(table.state(0), State::Reserved);
}

/// The plain way to choose victims: sort all the slots.
fn lowest_ranked(table: &SlotTable, wanted: &[Expert], scores: &Shifting) -> Vec<Expert> {
    let idle = table.slots.iter().filter(|slot| slot.references == 0).filter_map(|slot| slot.occupant);
    let mut candidates: Vec<Occupant> = idle.filter(|occupant| !wanted.contains(&occupant.expert)).collect();
    let product = |expert: Expert| (scores.score(expert) * scores.weight(expert.bank)) as u32;
    candidates.sort_by_key(|occupant| (!occupant.is_scan_only, product(occupant.expert), occupant.last_use));
    candidates.iter().map(|occupant| occupant.expert).collect()
}

#[test]
fn victims_are_the_lowest_ranked_of_the_whole_pool_whatever_is_hinted() {
    let mut random = fastrand::Rng::with_seed(1);
    let spare = Spare { for_misses: 3, for_hints: 3 };
    let mut table = SlotTable::new((0..24).map(|_| Vec::new()).collect(), spare);
    let mut scores = Shifting::default();
    let mut leases = VecDeque::new();
    let mut evictions = 0;
    for turn in 0..3000 {
        table.hint(Expert { bank: random.usize(..3), id: random.u32(..20) }, random.bool());
        let bank = random.usize(..3);
        scores.claimed_at[bank] = turn;
        scores.weights = [0; 3].map(|_| random.u8(1..5).into());
        let ids: std::collections::BTreeSet<u32> = (0..3).map(|_| random.u32(..20)).collect();
        let wanted: Vec<Expert> = ids.into_iter().map(|id| Expert { bank, id }).collect();
        let expected = lowest_ranked(&table, &wanted, &scores);
        let claim = table.claim(bank, &wanted, random.u8(..4) == 0, &scores).unwrap();
        assert_eq!(claim.victims, expected[..claim.victims.len()]);
        assert!(claim.victims.is_empty() || table.unoccupied() == spare.total());
        evictions += claim.victims.len();
        for &index in &claim.missed {
            fill(&mut table, index);
        }
        table.confirm(&claim);
        leases.push_back(claim.slots);
        if leases.len() > 2 {
            table.release(&leases.pop_front().unwrap());
        }
    }
    assert!(evictions > 3000);
}
