//! How far a student's pass is from its teacher's, and the gradient of that distance.

use rayon::prelude::*;
use ws_core::Token;

use super::math::{Grid, dot, exp, largest, set_product, sum, wide};
use super::network::{Network, Pass, Pulls};

/// Tokens whose logits are held at once.
pub const HEAD_TOKENS: usize = 512;
/// Logits that are summed in F32 before the sum goes on in F64.
const RUN: usize = 1024;
/// Keeps the cosine of a zero vector finite.
const LEAST_SQUARE: f32 = 1e-16;

/// The weights of the loss's terms.
#[derive(Clone, Copy, Debug)]
pub struct Mix {
    pub cross_entropy: f32,
    pub kl: f32,
    pub cosine: f32,
    /// None leaves the routers out.
    pub router: Option<f32>,
}

/// Means over tokens, in nats where that applies.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    pub cross_entropy: f64,
    pub teacher_cross_entropy: f64,
    /// KL(teacher || student) at temperature 2, times 4.
    pub soft_kl: f64,
    /// The same at temperature 1.
    pub kl: f64,
    /// The share of tokens at which both find the same successor likeliest.
    pub agreement: f64,
    /// One less the cosine of the residuals, over all layers.
    pub cosine: f64,
    /// KL(teacher || student) of the routers' softmax over all experts, over all layers.
    pub router_kl: f64,
}

impl Terms {
    /// `self += share * other`.
    pub fn add(&mut self, other: &Self, share: f64) {
        self.cross_entropy += share * other.cross_entropy;
        self.teacher_cross_entropy += share * other.teacher_cross_entropy;
        self.soft_kl += share * other.soft_kl;
        self.kl += share * other.kl;
        self.agreement += share * other.agreement;
        self.cosine += share * other.cosine;
        self.router_kl += share * other.router_kl;
    }

    /// The loss.
    pub fn total(&self, mix: Mix) -> f64 {
        f64::from(mix.cross_entropy) * self.cross_entropy
            + f64::from(mix.kl) * self.soft_kl
            + f64::from(mix.cosine) * self.cosine
            + f64::from(mix.router.unwrap_or(0.0)) * self.router_kl
    }
}

/// One token's terms. The student's logits become the gradient of `fit * cross_entropy + follow *
/// soft_kl`. A softmax's odds at temperature 1 are the squares of those at 2, so one `exp` serves both.
#[inline(always)]
fn judge_token(
    student: &mut [f32],
    teacher: &mut [f32],
    target: usize,
    fit: f32,
    follow: f32,
) -> Terms {
    let (peak, teacher_peak) = (largest(student), largest(teacher));
    let best = teacher.iter().position(|&logit| logit == teacher_peak).unwrap_or(0);
    let agreement = f64::from(u8::from(student[best] == peak));
    let (own, theirs) = (student[target] - peak, teacher[target] - teacher_peak);

    let (mut sums, mut gaps) = ([0.0_f64; 6], [0.0_f32; RUN]);
    for (student, teacher) in student.chunks_mut(RUN).zip(teacher.chunks_mut(RUN)) {
        let gaps = &mut gaps[..student.len()];
        for ((own, theirs), gap) in student.iter_mut().zip(&mut *teacher).zip(&mut *gaps) {
            let (low, teacher_low) = (*own - peak, *theirs - teacher_peak);
            (*own, *theirs) = (exp(0.5 * low), exp(0.5 * teacher_low));
            *gap = *theirs * (teacher_low - low);
        }
        let soft = [sum(student), sum(teacher), sum(gaps)];
        let sharp = [dot(student, student), dot(teacher, teacher), dot(teacher, gaps)];
        for (total, part) in sums.iter_mut().zip(soft.into_iter().chain(sharp)) {
            *total += f64::from(part);
        }
    }
    let [soft, teacher_soft, soft_gap, sharp, teacher_sharp, sharp_gap] = sums;

    let by_square = fit / sharp as f32;
    let (by_own, by_theirs) = (2.0 * follow / soft as f32, 2.0 * follow / teacher_soft as f32);
    for (own, theirs) in student.iter_mut().zip(&*teacher) {
        *own = *own * (*own * by_square + by_own) - theirs * by_theirs;
    }
    student[target] -= fit;
    Terms {
        cross_entropy: sharp.ln() - f64::from(own),
        teacher_cross_entropy: teacher_sharp.ln() - f64::from(theirs),
        soft_kl: 4.0 * (0.5 * soft_gap / teacher_soft + (soft / teacher_soft).ln()),
        kl: sharp_gap / teacher_sharp + (sharp / teacher_sharp).ln(),
        agreement,
        ..Terms::default()
    }
}

/// The sum of a term over rows, and its gradient. `term(student, teacher, out)` gives a row's.
fn compare(
    student: &Grid,
    teacher: &Grid,
    term: impl Fn(&[f32], &[f32], &mut [f32]) -> f32 + Sync,
) -> (f64, Grid) {
    let mut pulls = Grid::zeros(student.rows(), student.cols);
    let rows = pulls.values.par_chunks_mut(student.cols).enumerate();
    let terms: Vec<f32> =
        rows.map(|(index, out)| term(student.row(index), teacher.row(index), out)).collect();
    (terms.into_iter().map(f64::from).sum(), pulls)
}

#[inline(always)]
fn cosine_term(student: &[f32], teacher: &[f32], weight: f32, out: &mut [f32]) -> f32 {
    let square = dot(student, student).max(LEAST_SQUARE);
    let inverse = (square.sqrt() * dot(teacher, teacher).max(LEAST_SQUARE).sqrt()).recip();
    let cosine = dot(student, teacher) * inverse;
    let (by_own, by_theirs) = (weight * cosine / square, weight * inverse);
    for ((out, own), theirs) in out.iter_mut().zip(student).zip(teacher) {
        *out = own * by_own - theirs * by_theirs;
    }
    1.0 - cosine
}

fn router_term(student: &[f32], teacher: &[f32], weight: f32, out: &mut [f32]) -> f32 {
    let [own_total, their_total] = [student, teacher].map(|logits| {
        let peak = largest(logits);
        peak + logits.iter().map(|logit| exp(logit - peak)).sum::<f32>().ln()
    });
    let mut kl = 0.0;
    for ((out, own), theirs) in out.iter_mut().zip(student).zip(teacher) {
        let (own, theirs) = (own - own_total, theirs - their_total);
        *out = weight * (exp(own) - exp(theirs));
        kl += exp(theirs) * (theirs - own);
    }
    kl
}

/// A model and its pass over a batch.
pub type Side<'a> = (&'a Network, &'a Pass);

/// The terms that read the logits. With a mix, also the gradient of what the student's head reads.
pub fn judge_logits(
    student: Side<'_>,
    teacher: Side<'_>,
    targets: &[Token],
    mix: Option<Mix>,
) -> (Terms, Grid) {
    let (tokens, width) = (targets.len(), student.1.output.cols);
    let (fit, follow) = mix.map_or((0.0, 0.0), |mix| (mix.cross_entropy, mix.kl));
    let (fit, follow) = (fit / tokens as f32, follow / tokens as f32);
    let (mut terms, mut pulls) = (Terms::default(), Grid::zeros(tokens, width));
    let blocks = targets.chunks(HEAD_TOKENS).zip(pulls.values.chunks_mut(HEAD_TOKENS * width));
    for (index, (targets, out)) in blocks.enumerate() {
        let rows = index * HEAD_TOKENS..index * HEAD_TOKENS + targets.len();
        let [mut own, mut theirs] = [student, teacher].map(|(network, pass)| {
            Grid::product(pass.output.view().rows(rows.clone()), network.head().t())
        });
        let vocab = own.cols;
        let pairs = own.values.par_chunks_mut(vocab).zip(theirs.values.par_chunks_mut(vocab));
        let found: Vec<Terms> = pairs
            .zip(targets)
            .map(|((own, theirs), &target)| {
                wide!(judge_token(own, theirs, target as usize, fit, follow))
            })
            .collect();
        found.iter().for_each(|token| terms.add(token, 1.0 / tokens as f64));
        if mix.is_some() {
            set_product(out, own.view(), student.0.head());
        }
    }
    (terms, pulls)
}

/// Every term, and the gradient of their mix.
pub fn judge(student: Side<'_>, teacher: Side<'_>, targets: &[Token], mix: Mix) -> (Terms, Pulls) {
    let (mut terms, output) = judge_logits(student, teacher, targets, Some(mix));
    let (own, theirs) = (student.1, teacher.1);
    let count = (own.routes.len() * targets.len()) as f32;
    let mut pulls = Pulls { hidden: Vec::new(), routes: Vec::new(), output };
    for (own, theirs) in own.hidden.iter().zip(&theirs.hidden).skip(1) {
        let weight = mix.cosine / count;
        let (total, pull) =
            compare(own, theirs, |own, theirs, out| wide!(cosine_term(own, theirs, weight, out)));
        terms.cosine += total / f64::from(count);
        pulls.hidden.push(pull);
    }
    for (own, theirs) in own.routes.iter().zip(&theirs.routes) {
        let (Some(own), Some(theirs), Some(weight)) = (own, theirs, mix.router) else {
            pulls.routes.push(None);
            continue;
        };
        let (total, pull) =
            compare(own, theirs, |own, theirs, out| router_term(own, theirs, weight / count, out));
        terms.router_kl += total / f64::from(count);
        pulls.routes.push(Some(pull));
    }
    (terms, pulls)
}
