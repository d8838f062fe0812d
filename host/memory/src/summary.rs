//! Extractive summaries: similar episodes are clustered, and cut to their most informative
//! sentences.

use std::collections::BTreeSet;

use crate::database::episodes::EmbeddedEpisode;
use crate::embed::{dot, normalise};
use crate::terms::Terms;
use crate::{Episode, Kind};

/// The episodes in one summary. With more, its vector would be far from each of them.
pub(crate) const CLUSTER_SIZE: usize = 4;
/// The most bytes in a summary's text, which its members share equally.
const MAX_BYTES: usize = 1000;
const MAX_TAGS: usize = 16;

/// Clusters greedily: each episode not yet in a cluster is grouped with its nearest neighbours.
pub(crate) fn clusters(mut ungrouped: Vec<EmbeddedEpisode>) -> Vec<Vec<EmbeddedEpisode>> {
    let mut clusters = Vec::new();
    while let Some(seed) = ungrouped.pop() {
        let mut ranked: Vec<(f32, EmbeddedEpisode)> =
            ungrouped.into_iter().map(|other| (dot(&seed.1, &other.1), other)).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        ungrouped = ranked.into_iter().map(|(_, other)| other).collect();

        let mut cluster = ungrouped.split_off(ungrouped.len().saturating_sub(CLUSTER_SIZE - 1));
        cluster.push(seed);
        cluster.sort_by_key(|(episode, _)| (episode.time, episode.id));
        clusters.push(cluster);
    }
    clusters
}

/// One episode for a cluster: a line for each member, and the mean of their vectors.
pub(crate) fn summarise(cluster: &[EmbeddedEpisode]) -> EmbeddedEpisode {
    let mut summary = Episode { kind: Kind::Summary, importance: f32::MIN, ..Episode::default() };
    let mut centre = vec![0_f32; cluster.first().map_or(0, |(_, vector)| vector.len())];
    let mut lines = Vec::new();
    let mut tags = BTreeSet::new();
    for (member, vector) in cluster {
        let line = extract(&member.text(), MAX_BYTES / cluster.len());
        if !lines.contains(&line) {
            lines.push(line);
        }
        tags.extend(member.tags.iter().cloned());
        summary.time = summary.time.max(member.time);
        summary.importance = summary.importance.max(member.importance);
        summary.recalls = summary.recalls.saturating_add(member.recalls);
        for (sum, value) in centre.iter_mut().zip(vector) {
            *sum += value;
        }
    }
    summary.outcome = lines.join("\n");
    summary.tags = tags.into_iter().take(MAX_TAGS).collect();
    normalise(&mut centre);
    (summary, centre)
}

/// The sentences that are densest in exact terms and fit in `max_bytes` bytes, in their own order.
fn extract(text: &str, mut max_bytes: usize) -> String {
    let mut sentences: Vec<(usize, &str, f32)> = (text.lines())
        .flat_map(|line| line.split_inclusive(". "))
        .map(str::trim)
        .filter(|sentence| !sentence.is_empty())
        .enumerate()
        .map(|(index, sentence)| {
            let weight: f32 = Terms::of(sentence).iter().map(|(_, weight)| weight).sum();
            (index, sentence, weight / (sentence.len() as f32).sqrt())
        })
        .collect();
    sentences.sort_by(|a, b| b.2.total_cmp(&a.2));

    let mut kept = Vec::new();
    for (index, sentence, _) in sentences {
        // Only the best sentence may be truncated to fit.
        if sentence.len() <= max_bytes || kept.is_empty() {
            kept.push((index, &sentence[..sentence.floor_char_boundary(max_bytes)]));
            max_bytes = max_bytes.saturating_sub(sentence.len() + 1);
        }
    }
    kept.sort_unstable();
    kept.into_iter().map(|(_, sentence)| sentence).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_keeps_the_sentence_with_its_identifier() {
        let text = "Well, that is that. The token is QX-7781. It was what it was.";
        assert_eq!(extract(text, 30), "The token is QX-7781.");
        assert_eq!(extract(text, 100), text);
        assert_eq!(extract("ééé", 3), "é");
    }

    #[test]
    fn episodes_of_like_meaning_share_a_cluster() {
        let on_axis = |id: i64| {
            let vector = if id % 2 == 0 { vec![1.0, 0.0] } else { vec![0.0, 1.0] };
            (Episode { id, ..Episode::default() }, vector)
        };
        let ids: Vec<Vec<i64>> = (clusters((0..8).map(on_axis).collect()).iter())
            .map(|cluster| cluster.iter().map(|(episode, _)| episode.id).collect())
            .collect();
        assert_eq!(ids, [[1, 3, 5, 7], [0, 2, 4, 6]]);
    }
}
