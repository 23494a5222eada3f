//! Whether the two sides computed the same model.
//!
//! Both are led through the same text, and asked at each step for their likeliest next tokens. Comparing generated
//! text would not do: one near-tie changes all that follows it, and a wrong weight may change nothing.

use serde::{Deserialize, Serialize};

/// The largest mean KL divergence, in nats a token, that is taken for rounding.
///
/// With Granite 1B in Q4_K_M, other ways of rounding give about 0.014, since they change the choice of some experts.
/// One wrong tensor of experts in its 24 layers gives 0.13.
const TOLERANCE: f64 = 0.05;

#[derive(Deserialize, PartialEq)]
pub struct Candidate {
    id: u32,
    /// JSON has null for a NaN.
    logprob: Option<f64>,
}

/// The likeliest next tokens. It is empty where the server gave none, as it does for half of a character.
pub type Prediction = Vec<Candidate>;

#[derive(Serialize, Clone, Copy, PartialEq, Debug)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Identical,
    Rounding,
    Disagree,
}

#[derive(Serialize)]
pub struct Check {
    pub verdict: Verdict,
    pub tokens: usize,
    /// NaN if either side computed one.
    pub mean_kl: f64,
    pub tolerance: f64,
}

/// `None` if there is no step at which both sides gave a prediction.
pub fn compare(alone: &[Prediction], served: &[Prediction]) -> Option<Check> {
    let steps: Vec<_> = alone.iter().zip(served).filter(|(p, q)| !p.is_empty() && !q.is_empty()).collect();
    if steps.is_empty() {
        return None;
    }
    let mean_kl = steps.iter().map(|(p, q)| divergence(p, q)).sum::<f64>() / steps.len() as f64;
    let verdict = if mean_kl.is_nan() || mean_kl > TOLERANCE {
        Verdict::Disagree
    } else if alone == served {
        Verdict::Identical
    } else {
        Verdict::Rounding
    };
    Some(Check { verdict, tokens: steps.len(), mean_kl, tolerance: TOLERANCE })
}

/// The least that KL(p || q) can be, given only the likeliest tokens of each.
///
/// It sums `p ln(p / q) - p + q`, which over all tokens is the divergence. No term is negative, so leaving out the
/// tokens that neither side lists can only lower it.
fn divergence(p: &Prediction, q: &Prediction) -> f64 {
    let logprob = |candidate: &Candidate| candidate.logprob.unwrap_or(f64::NAN);
    let listed = |side: &Prediction, id| side.iter().find(|candidate| candidate.id == id).map(logprob);
    // A token that a side does not list is at most as likely as the last that it does.
    let unlisted = |side: &Prediction, other: f64| side.iter().map(logprob).fold(other, f64::min);
    let term = |p: f64, q: f64| p.exp() * (p - q - 1.0) + q.exp();
    let of_p = p.iter().map(|one| term(logprob(one), listed(q, one.id).unwrap_or(unlisted(q, logprob(one)))));
    let only_of_q = q.iter().filter(|one| listed(p, one.id).is_none());
    of_p.chain(only_of_q.map(|one| term(unlisted(p, logprob(one)), logprob(one)))).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prediction(tokens: &[(u32, f64)]) -> Prediction {
        tokens
            .iter()
            .map(|&(id, p)| Candidate { id, logprob: Some(p.ln()).filter(|p| !p.is_nan()) })
            .collect()
    }

    fn verdict(alone: &[(u32, f64)], served: &[(u32, f64)]) -> Option<Verdict> {
        compare(&[prediction(alone)], &[prediction(served)]).map(|check| check.verdict)
    }

    #[test]
    fn whole_distributions_give_the_textbook_divergence() {
        let found = divergence(&prediction(&[(1, 0.5), (2, 0.5)]), &prediction(&[(2, 0.75), (1, 0.25)]));
        assert!((found - 0.5 * (4.0f64 / 3.0).ln()).abs() < 1e-12, "{found}");
    }

    #[test]
    fn a_near_tie_is_rounding_and_the_same_choice_may_be_a_fault() {
        let alone = [(1, 0.41), (2, 0.4), (3, 0.1)];
        assert_eq!(verdict(&alone, &alone), Some(Verdict::Identical));
        assert_eq!(verdict(&alone, &[(2, 0.41), (1, 0.4), (4, 0.1)]), Some(Verdict::Rounding));
        assert_eq!(verdict(&alone, &[(1, 0.7), (2, 0.2), (3, 0.05)]), Some(Verdict::Disagree));
    }

    #[test]
    fn lists_with_no_token_in_common_disagree() {
        assert_eq!(verdict(&[(1, 0.9), (2, 0.01)], &[(3, 0.9), (4, 0.01)]), Some(Verdict::Disagree));
    }

    #[test]
    fn neither_a_nan_nor_nothing_passes() {
        assert_eq!(verdict(&[(1, 0.9)], &[(1, f64::NAN)]), Some(Verdict::Disagree));
        assert_eq!(verdict(&[(1, f64::NAN)], &[(1, f64::NAN)]), Some(Verdict::Disagree));
        assert_eq!(verdict(&[(1, 0.9)], &[]), None);
    }
}
