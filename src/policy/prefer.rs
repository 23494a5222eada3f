//! The rule of `prefer_resident`: which of a token's experts make way for ones that are in memory.
//!
//! The weakest choice that is not in memory is compared with the best expert that is in memory and was not chosen.
//! It is replaced if the difference of their scores is less than `strength` times the weight of all the token's
//! choices. Then the next two are compared. So the strength is the share of the weight that a replacement may lose,
//! and a token that depends on a few experts keeps them.

/// One in so many of a token's choices, rounded up, are its strongest, and are never replaced.
const KEPT_ONE_IN: usize = 4;

/// Replaces some of the `choices` in place, and returns how many. They are distinct, and in any order.
///
/// `scores` are what the router chose by, with negative infinity for an expert that it has ruled out. `weights` are the
/// same without any bias that is only for choosing. Both have a value for each expert.
pub(crate) fn prefer_resident(
    strength: f32,
    scores: &[f32],
    weights: &[f32],
    choices: &mut [u32],
    is_resident: impl Fn(u32) -> bool,
) -> usize {
    let score = |id: u32| scores[id as usize];
    let allowed_loss = strength * choices.iter().map(|&id| weights[id as usize]).sum::<f32>();

    let mut missing: Vec<usize> = (0..choices.len()).collect();
    missing.sort_by(|&a, &b| score(choices[b]).total_cmp(&score(choices[a])));
    missing.drain(..choices.len().div_ceil(KEPT_ONE_IN));
    missing.retain(|&place| !is_resident(choices[place]));
    let Some(&weakest) = missing.last() else { return 0 };

    // No later pair is closer than the first, so this leaves out no expert that could be used.
    let lowest = score(choices[weakest]) - allowed_loss;
    let mut spare: Vec<u32> = (0..scores.len() as u32)
        .filter(|&id| {
            score(id) > lowest && score(id).is_finite() && is_resident(id) && !choices.contains(&id)
        })
        .collect();
    spare.sort_by(|&a, &b| score(b).total_cmp(&score(a)));

    let mut replaced = 0;
    for (&place, id) in missing.iter().rev().zip(spare) {
        if score(choices[place]) - score(id) < allowed_loss {
            choices[place] = id;
            replaced += 1;
        }
    }
    replaced
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first four add up to 1.
    const WEIGHTS: [f32; 8] = [0.4, 0.25, 0.2, 0.15, 0.14, 0.12, 0.05, 0.01];

    fn used(strength: f32, scores: &[f32], mut choices: [u32; 4], resident: &[u32]) -> [u32; 4] {
        let before = choices;
        let count = prefer_resident(strength, scores, &WEIGHTS, &mut choices, |id| resident.contains(&id));
        assert_eq!(count, choices.iter().filter(|id| !before.contains(id)).count());
        choices
    }

    #[test]
    fn the_strength_is_the_weight_that_a_replacement_may_lose() {
        for (strength, expected) in
            [(0.0, [0, 1, 2, 3]), (0.005, [0, 1, 2, 3]), (0.02, [0, 1, 2, 4]), (0.09, [0, 1, 5, 4])]
        {
            assert_eq!(used(strength, &WEIGHTS, [0, 1, 2, 3], &[4, 5, 6]), expected, "{strength}");
        }
    }

    #[test]
    fn a_resident_choice_stays_and_is_not_used_twice() {
        assert_eq!(used(0.09, &WEIGHTS, [0, 1, 2, 3], &[3, 5]), [0, 1, 5, 3]);
        assert_eq!(used(1.0, &WEIGHTS, [0, 1, 2, 3], &[3]), [0, 1, 2, 3]);
    }

    #[test]
    fn the_strongest_stays_wherever_it_stands() {
        assert_eq!(used(1.0, &WEIGHTS, [3, 1, 2, 0], &[4, 5, 6, 7]), [4, 6, 5, 0]);
        assert_eq!(prefer_resident(1.0, &WEIGHTS, &WEIGHTS, &mut [0], |id| id > 0), 0);
        assert_eq!(prefer_resident(1.0, &WEIGHTS, &WEIGHTS, &mut [], |_| true), 0);
    }

    #[test]
    fn a_bias_counts_in_the_choice_but_not_in_the_weight() {
        let mut scores = WEIGHTS.map(|weight| weight + 30.0);
        assert_eq!(used(0.005, &scores, [0, 1, 2, 3], &[4, 7]), [0, 1, 2, 3]);
        scores[7] += 0.137;
        assert_eq!(used(0.005, &scores, [0, 1, 2, 3], &[4, 7]), [0, 1, 2, 7]);
    }

    #[test]
    fn an_expert_that_is_ruled_out_is_never_used() {
        for ruled_out in [f32::NEG_INFINITY, f32::NAN] {
            let mut scores = WEIGHTS;
            scores[4] = ruled_out;
            assert_eq!(used(1.0, &scores, [0, 1, 2, 3], &[4, 6]), [0, 1, 2, 6]);
        }
    }
}
