use fastrand::Rng;

use super::*;

const SHAPE: BankShape = BankShape { experts: 64, top_k: Some(4) };

/// A bank and its ids.
type Acquire = (usize, Vec<u32>);

#[derive(Clone, Copy)]
enum Slots {
    PerBank(usize),
    Pooled(usize),
}

#[derive(Clone, Copy, PartialEq)]
enum Policy {
    Lru,
    Forecast,
}

fn misses(shapes: &[BankShape], acquires: &[Acquire], slots: Slots, policy: Policy) -> f64 {
    let mut forecast = Forecast::new(shapes);
    let mut caches: Vec<Vec<(usize, u32)>> = vec![Vec::new(); shapes.len()];
    let mut misses = 0;
    for (bank, ids) in acquires {
        let (residents, capacity) = match slots {
            Slots::PerBank(capacity) => (&mut caches[*bank], capacity),
            Slots::Pooled(capacity) => (&mut caches[0], capacity),
        };
        let mut wanted: Vec<_> = ids.iter().map(|&id| (*bank, id)).collect();
        wanted.sort_unstable();
        wanted.dedup();
        let before = residents.len();
        residents.retain(|resident| !wanted.contains(resident));
        misses += wanted.len() - (before - residents.len());
        if policy == Policy::Forecast {
            forecast.observe(*bank, ids, false);
        }
        while residents.len() + wanted.len() > capacity {
            forecast.prepare(*bank);
            let score = |&(bank, id): &(usize, u32)| match slots {
                Slots::PerBank(_) => forecast.score(bank, id),
                Slots::Pooled(_) => pooled_score(&forecast, bank, id),
            };
            // Residents run from the least recently used, and a tie evicts the first.
            let lowest = residents.iter().map(score).enumerate().min_by(|a, b| a.1.total_cmp(&b.1));
            residents.remove(lowest.expect("an acquire fits its slots").0);
        }
        residents.extend(wanted);
    }
    misses as f64
}

fn ratio_to_lru(shapes: &[BankShape], acquires: &[Acquire], slots: Slots) -> f64 {
    misses(shapes, acquires, slots, Policy::Forecast) / misses(shapes, acquires, slots, Policy::Lru)
}

fn scores(forecast: &Forecast, bank: usize) -> Vec<f32> {
    (0..SHAPE.experts).map(|expert| forecast.score(bank, expert)).collect()
}

/// The `count` experts with the highest scores, sorted by id.
fn top_experts(forecast: &Forecast, bank: usize, count: usize) -> Vec<u32> {
    let mut experts: Vec<u32> = (0..SHAPE.experts).collect();
    experts.sort_by(|&a, &b| forecast.score(bank, b).total_cmp(&forecast.score(bank, a)));
    experts.truncate(count);
    experts.sort_unstable();
    experts
}

/// Four experts, in a cycle of eight tokens among the 32 from `first`.
fn cyclic_token(step: u32, first: u32) -> Vec<u32> {
    (0..4).map(|at| first + step % 8 * 4 + at).collect()
}

#[test]
fn what_followed_before_scores_highest_also_after_the_history_wraps() {
    let mut forecast = Forecast::new(&[SHAPE; 2]);
    for step in 0..2500 {
        for bank in 0..2 {
            forecast.observe(bank, &cyclic_token(step, 0), false);
        }
        // By rates alone, the next token's experts would be the worst of the cycle.
        if step % 97 == 96 {
            forecast.prepare(1);
            assert_eq!(top_experts(&forecast, 1, 4), cyclic_token(step + 1, 0), "step {step}");
        }
    }
}

#[test]
fn each_sequence_of_a_batch_is_followed_whatever_top_k_is_stated() {
    for top_k in [Some(4), Some(6), Some(0), None] {
        let mut forecast = Forecast::new(&[BankShape { top_k, ..SHAPE }]);
        // The sequences have different periods, so the batch as a whole has not been seen before.
        let batch = |step| [cyclic_token(step, 0), cyclic_token(step % 7, 32)].concat();
        for step in 0..20 {
            forecast.observe(0, &cyclic_token(step, 0), false);
        }
        for step in 0..50 {
            forecast.observe(0, &batch(step), false);
        }
        forecast.prepare(0);
        let mut likeliest = top_experts(&forecast, 0, 16);
        likeliest.retain(|expert| batch(50).contains(expert));
        assert_eq!(likeliest, batch(50), "{top_k:?}");
    }
}

#[test]
fn tokens_are_counted_from_the_ids() {
    let mut counter = TokenCounter::new(&[BankShape { top_k: Some(8), ..SHAPE }; 2]);
    let four_of_six: Vec<u32> = (0..24).map(|at| at % 6).collect();
    assert_eq!(counter.count_tokens(0, &four_of_six), 4);
    // These would also fit three tokens of eight ids, but a top-k of 8 has just been ruled out.
    assert_eq!(counter.count_tokens(0, &(0..24).collect::<Vec<_>>()), 4);
    assert_eq!(counter.count_tokens(0, &[0, 1, 2, 3, 4, 5]), 1);
    // A bank whose ids are the first one's, halved.
    assert_eq!(counter.count_tokens(1, &[0, 0, 1, 1, 2, 2]), 1);
}

#[test]
fn a_prefill_teaches_its_experts_and_leaves_the_earlier_ones_a_score() {
    let mut forecast = Forecast::new(&[SHAPE]);
    for _ in 0..200 {
        forecast.observe(0, &[1, 2, 3, 4], false);
    }
    let prompt = [[8, 9, 10, 11].repeat(4000), [12, 13, 14, 15].repeat(4000)].concat();
    forecast.observe(0, &prompt, true);
    assert_eq!(top_experts(&forecast, 0, 4), [12, 13, 14, 15]);
    assert_eq!(top_experts(&forecast, 0, 12), [1, 2, 3, 4, 8, 9, 10, 11, 12, 13, 14, 15]);
}

#[test]
fn preparing_earlier_or_twice_changes_no_later_score() {
    let mut eager = Forecast::new(&[SHAPE]);
    let mut lazy = Forecast::new(&[SHAPE]);
    let mut rng = Rng::with_seed(1);
    for _ in 0..300 {
        let ids = rng.choose_multiple(0..SHAPE.experts, 4);
        lazy.observe(0, &ids, false);
        eager.observe(0, &ids, false);
        eager.prepare(0);
    }
    eager.prepare(0);
    lazy.prepare(0);
    assert_eq!(scores(&eager, 0), scores(&lazy, 0));
}

#[test]
fn a_pool_spares_the_bank_that_comes_next_and_gives_up_on_one_that_never_does() {
    let mut forecast = Forecast::new(&[SHAPE; 4]);
    for turn in 0..42 {
        forecast.observe(turn % 4, &[1, 2, 3, 4], false);
    }
    assert!(pooled_score(&forecast, 2, 1) > pooled_score(&forecast, 0, 1));
    for turn in 0..300 {
        forecast.observe(turn % 3, &cyclic_token(turn as u32 / 3, 0), false);
    }
    assert!((0..32).all(|expert| pooled_score(&forecast, 0, expert) > pooled_score(&forecast, 3, 1)));
}

#[test]
fn any_calls_leave_every_score_finite() {
    let shapes = [(0, None), (1, Some(0)), (64, Some(4)), (300, Some(u32::MAX)), (70_000, None)]
        .map(|(experts, top_k)| BankShape { experts, top_k });
    let mut forecast = Forecast::new(&shapes);
    let mut rng = Rng::with_seed(2);
    for _ in 0..4000 {
        // Bank 4 is huge and slow, and bank 5 does not exist, so both are chosen rarely.
        let bank = if rng.u8(..50) == 0 { rng.usize(4..6) } else { rng.usize(..4) };
        let id_limit = rng.choice([2, 70, 70_100]).unwrap();
        let len = rng.choice([0, 1, 4, 7, 32, 256]).unwrap();
        let ids: Vec<u32> = (0..len).map(|_| rng.u32(..id_limit)).collect();
        forecast.observe(bank, &ids, rng.u8(..10) == 0);
        forecast.prepare(rng.usize(..6));
        for id in ids.into_iter().chain([0, u32::MAX]) {
            for score in [forecast.score(bank, id), pooled_score(&forecast, bank, id)] {
                assert!(score == 0.0 || score.is_normal() && score > 0.0, "{score}");
            }
        }
    }
}

#[test]
fn the_largest_models_need_a_few_mib() {
    for (banks, experts, top_k) in [(40, 384, Some(6)), (48, 512, Some(10)), (96, 512, None)] {
        assert!(Forecast::bytes(&vec![BankShape { experts, top_k }; banks]) < 7 << 20);
    }
}

#[test]
fn routing_made_for_lru_costs_under_half_as_much_again() {
    // A working set that just fits, and is replaced without warning: LRU is all but optimal.
    let mut rng = Rng::with_seed(3);
    let mut acquires = Vec::new();
    for _ in 0..12 {
        let sets = [(); 4].map(|()| rng.choose_multiple(0..SHAPE.experts, 12));
        for bank in (0..4).cycle().take(4 * 60) {
            acquires.push((bank, rng.choose_multiple(sets[bank].iter().copied(), 4)));
        }
    }
    let ratio = ratio_to_lru(&[SHAPE; 4], &acquires, Slots::PerBank(12));
    assert!(ratio < 1.5, "{ratio}");
}

mod on_real_routing {
    use std::io::{BufRead, BufReader};
    use std::sync::LazyLock;

    use super::*;

    const GRANITE: [BankShape; 24] = [BankShape { experts: 32, top_k: Some(8) }; 24];

    /// For each token, each layer's ids.
    static TOKENS: LazyLock<Vec<Vec<Vec<u32>>>> = LazyLock::new(|| {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/assets/granite-1b-mixed.jsonl.gz");
        let lines = BufReader::new(flate2::read::GzDecoder::new(std::fs::File::open(path).unwrap())).lines();
        lines.skip(1).map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
    });

    fn acquires(tokens: &[Vec<Vec<u32>>]) -> Vec<Acquire> {
        tokens.iter().flat_map(|token| token.iter().cloned().enumerate()).collect()
    }

    #[test]
    fn one_sequence_misses_far_less_than_under_lru() {
        let [small, large] =
            [12, 16].map(|slots| ratio_to_lru(&GRANITE, &acquires(&TOKENS), Slots::PerBank(slots)));
        assert!((small * large).sqrt() < 0.84, "{small} {large}");
    }

    #[test]
    fn a_batch_of_two_misses_less_than_under_lru() {
        let (early, late) = TOKENS.split_at(TOKENS.len() / 2);
        let both = acquires(early).into_iter().zip(acquires(late));
        let batches: Vec<Acquire> =
            both.map(|((bank, one), (_, other))| (bank, [one, other].concat())).collect();
        let ratio = ratio_to_lru(&GRANITE, &batches, Slots::PerBank(20));
        assert!(ratio < 0.9, "{ratio}");
    }

    #[test]
    fn skipped_and_repeated_layers_still_miss_less_than_under_lru() {
        let mut rng = Rng::with_seed(4);
        let irregular = |acquire| vec![acquire; rng.choice([0, 1, 1, 1, 2]).unwrap()];
        let acquires: Vec<Acquire> = acquires(&TOKENS).into_iter().flat_map(irregular).collect();
        let ratio = ratio_to_lru(&GRANITE, &acquires, Slots::PerBank(16));
        assert!(ratio < 0.95, "{ratio}");
    }

    #[test]
    fn a_pool_beats_slots_per_layer_and_hits_below_a_tokens_working_set() {
        let acquires = acquires(&TOKENS);
        let count = |slots, policy| misses(&GRANITE, &acquires, slots, policy);
        assert!(
            count(Slots::Pooled(24 * 12), Policy::Forecast) < count(Slots::PerBank(12), Policy::Forecast)
        );
        let requests = 8.0 * acquires.len() as f64;
        assert_eq!(count(Slots::Pooled(24 * 4), Policy::Lru), requests);
        assert!(count(Slots::Pooled(24 * 4), Policy::Forecast) < 0.75 * requests);
    }
}

fn pooled_score(forecast: &Forecast, bank: usize, id: u32) -> f32 {
    forecast.score(bank, id) * forecast.pool_weight(bank)
}
