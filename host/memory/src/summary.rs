//! Summaries: similar episodes share one row and one vector, and each keeps its dated line.

use std::collections::BTreeSet;

use crate::database::episodes::EmbeddedEpisode;
use crate::embed::{dot, normalise};
use crate::{Episode, Kind, Line, time};

/// The episodes in one summary. With more, its vector would be far from each of them.
pub(crate) const CLUSTER_SIZE: usize = 4;
const MAX_TAGS: usize = 16;

/// Clusters greedily: each episode not yet in a cluster is grouped with its nearest neighbours.
pub(crate) fn clusters(mut ungrouped: Vec<EmbeddedEpisode>) -> Vec<Vec<EmbeddedEpisode>> {
    let mut clusters = Vec::new();
    while let Some(seed) = ungrouped.pop() {
        let mut ranked: Vec<(f32, EmbeddedEpisode)> =
            ungrouped.into_iter().map(|other| (dot(&seed.1, &other.1), other)).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        ungrouped = ranked.into_iter().map(|(_, other)| other).collect();

        // One that is left over joins in, so that nothing that was chosen stays unfolded.
        let rest = ungrouped.len().saturating_sub(CLUSTER_SIZE - 1);
        let mut cluster = ungrouped.split_off(if rest == 1 { 0 } else { rest });
        cluster.push(seed);
        cluster.sort_by_key(|(episode, _)| (episode.time, episode.id));
        clusters.push(cluster);
    }
    clusters
}

/// One episode for a cluster: a line for each member, and the mean of their vectors.
pub(crate) fn summarise(cluster: &[EmbeddedEpisode]) -> EmbeddedEpisode {
    let blank = Episode { kind: Kind::Summary, ..Episode::default() };
    let mut summary = Episode { time: i64::MIN, importance: f32::MIN, ..blank };
    let mut centre = vec![0_f32; cluster.first().map_or(0, |(_, vector)| vector.len())];
    let mut tags = BTreeSet::new();
    for (member, vector) in cluster {
        let Episode { id, time, role, .. } = *member;
        summary.lines.push(Line {
            id,
            time,
            role,
            name: member.name.clone(),
            text: member.statement(),
        });
        tags.extend(member.tags.iter().cloned());
        summary.time = summary.time.max(time);
        summary.importance = summary.importance.max(member.importance);
        summary.recalls = summary.recalls.saturating_add(member.recalls);
        for (sum, value) in centre.iter_mut().zip(vector) {
            *sum += value;
        }
    }
    summary.outcome = listed(&summary.lines);
    summary.tags = tags.into_iter().take(MAX_TAGS).collect();
    normalise(&mut centre);
    (summary, centre)
}

/// The outcome of a summary with these lines.
pub(crate) fn listed(lines: &[Line]) -> String {
    let dated = |line: &Line| {
        let speaker = line.name.as_deref().or(line.role.map(|role| role.name())).unwrap_or("note");
        format!("{}, {speaker}: {}", time::date(line.time), line.text)
    };
    lines.iter().map(dated).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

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
