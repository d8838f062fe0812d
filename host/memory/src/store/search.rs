//! Gathers a namespace's candidates for a cue: by meaning, by terms, by time and by adjacency.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeInclusive;

use super::Store;
use crate::database::episodes::{Cursor, EmbeddedEpisode};
use crate::database::{Connection, NamespaceRow, Pooled, episodes, namespaces, postings, turns};
use crate::embed::dot;
use crate::search::candidate::{Candidate, Rarities};
use crate::search::cue::{Cue, Speaker, addresses};
use crate::search::{Query, Source};
use crate::terms::Terms;
use crate::{Episode, Error, Role, Scope};

/// Each ranking gives at least this many candidates. It gives more, up to the second number, until
/// it has given the third number of different statements.
const CANDIDATES: usize = 80;
const MAX_CANDIDATES: usize = 1536;
const STATEMENTS: usize = 24;
/// The newest holders of a term that are read.
const POSTINGS: usize = 4096;
/// A period with no more episodes than this is scanned, since the index might hold none of them
/// among its nearest.
const MAX_SCANNED: usize = 4096;
const NEWEST: usize = 32;
/// The best candidates, whose neighbours become candidates too.
const WITH_NEIGHBOURS: usize = 40;
/// Mentions of a name that are read to tell whether it is what one side calls the other.
const MENTIONS: usize = 16;

/// One namespace, open for a search.
pub(crate) struct NamespaceSource<'a> {
    store: &'a Store,
    connection: Box<dyn Pooled + 'a>,
    ns: NamespaceRow,
}

impl Store {
    /// None if nothing was written to `scope`.
    pub(crate) fn source(&self, scope: &Scope) -> Result<Option<NamespaceSource<'_>>, Error> {
        let connection = self.database.connect()?;
        let Some(ns) = namespaces::find(&**connection, scope)? else {
            self.database.close_index(scope);
            return Ok(None);
        };
        let embedder = self.embedder_info(ns.width)?;
        Ok(Some(NamespaceSource { store: self, connection, ns: ns.check_embedder(&embedder)? }))
    }
}

/// The candidates that have been read so far, by id.
pub(super) struct Pool<'a> {
    connection: &'a dyn Connection,
    ns: i64,
    cue: &'a Cue,
    rarities: Rarities,
    /// Episodes that were read together, to spare round trips; none for one that is not live.
    ahead: HashMap<i64, Option<EmbeddedEpisode>>,
    pub found: BTreeMap<i64, Vec<Candidate>>,
}

impl<'a> Pool<'a> {
    pub fn new(connection: &'a dyn Connection, ns: i64, cue: &'a Cue, rarities: Rarities) -> Self {
        Self { connection, ns, cue, rarities, ahead: HashMap::new(), found: BTreeMap::new() }
    }

    /// Reads episodes that are likely to be fetched.
    pub fn read_ahead(&mut self, ids: &[i64]) -> Result<(), Error> {
        let is_new = |id: &i64| !self.found.contains_key(id) && !self.ahead.contains_key(id);
        let ids: Vec<i64> = ids.iter().copied().filter(is_new).collect();
        if !ids.is_empty() {
            self.ahead.extend(ids.iter().map(|&id| (id, None)));
            let live = episodes::live_among(self.connection, self.ns, &ids)?;
            self.ahead.extend(live.into_iter().map(|live| (live.0.id, Some(live))));
        }
        Ok(())
    }

    /// An episode's candidates: none if it is not live, and one for each line of a summary.
    pub fn fetch(&mut self, id: i64) -> Result<&mut [Candidate], Error> {
        if !self.found.contains_key(&id) {
            self.read_ahead(&[id])?;
            let live = self.ahead.remove(&id).flatten();
            let each =
                |(episode, vector)| Candidate::each(self.cue, &self.rarities, episode, vector);
            self.found.insert(id, live.map_or_else(Vec::new, each));
        }
        Ok(self.found.entry(id).or_default())
    }

    /// Reads the best of a ranking. False if it ended before it had given enough.
    fn take(&mut self, ranking: impl Iterator<Item = i64>) -> Result<bool, Error> {
        let mut statements = HashSet::new();
        let ranking: Vec<i64> = ranking.take(MAX_CANDIDATES).collect();
        for (index, &id) in ranking.iter().enumerate() {
            if index % CANDIDATES == 0 {
                self.read_ahead(&ranking[index..ranking.len().min(index + CANDIDATES)])?;
            }
            let found = self.fetch(id)?.iter().filter(|found| found.is_statement());
            statements.extend(found.map(|found| found.hit.episode.outcome.clone()));
            if index + 1 >= CANDIDATES && statements.len() >= STATEMENTS {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn add_neighbours(&mut self) -> Result<(), Error> {
        let rank = |found: &Candidate| {
            found.fit(self.cue) + if found.hit.signals.speaker { 0.3 } else { 0.0 }
        };
        let threaded = self.found.values().flatten().filter_map(|found| {
            Some((rank(found), found.hit.episode.thread?, found.hit.episode.id))
        });
        let mut best: Vec<(f32, i64, i64)> = threaded.collect();
        best.sort_by(|a, b| b.0.total_cmp(&a.0));
        let around = |(_, thread, id)| turns::around(self.connection, thread, id, 2);
        let runs = best.into_iter().take(WITH_NEIGHBOURS).map(around);
        let runs = runs.collect::<Result<Vec<_>, _>>()?;
        self.read_ahead(&runs.concat())?;
        for run in runs {
            let mut follows = false;
            for id in run {
                let found = self.fetch(id)?;
                found.iter_mut().for_each(|found| found.follows_last |= follows);
                follows = !found.is_empty();
            }
        }
        Ok(())
    }
}

impl NamespaceSource<'_> {
    pub fn load_snapshot(&self, episode: &mut Episode) -> Result<(), Error> {
        episodes::snapshot(&**self.connection, episode.id).map(|slots| episode.snapshot = slots)
    }

    /// Adds the nearest episodes from these times, and the best of `holders` from them.
    fn gather(
        &self,
        pool: &mut Pool<'_>,
        holders: &[i64],
        times: Option<&RangeInclusive<i64>>,
    ) -> Result<(), Error> {
        let (Self { store, ns, .. }, connection) = (self, self.connection.connection());
        let timely = times.map(|times| episodes::during(connection, ns.id, times)).transpose()?;
        let timely: Option<HashSet<i64>> = timely.map(HashSet::from_iter);
        let is_timely = |id: &i64| timely.as_ref().is_none_or(|ids| ids.contains(id));
        pool.take(holders.iter().copied().filter(is_timely))?;

        let vector = &pool.cue.vector;
        if let Some(ids) = timely.as_ref().filter(|ids| ids.len() <= MAX_SCANNED) {
            let vectors =
                episodes::vectors_among(connection, ns.id, &Vec::from_iter(ids.iter().copied()))?;
            let mut ranked: Vec<_> =
                vectors.iter().map(|(id, own)| (dot(vector, own), *id)).collect();
            ranked.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)));
            return pool.take(ranked.into_iter().map(|(_, id)| id)).map(drop);
        }
        // An index may still hold what is superseded or folded, so it may have to be asked for more.
        for count in [2 * CANDIDATES, MAX_CANDIDATES] {
            let ids = store.database.nearest(connection, ns, vector, count)?;
            if pool.take(ids.iter().copied().filter(is_timely))? || ids.len() < count {
                break;
            }
        }
        Ok(())
    }
}

impl Source for NamespaceSource<'_> {
    fn repeats(&self, sentence: &str) -> Result<usize, Error> {
        Ok(self.connection.holders(self.ns.id, &postings::of_sentence(sentence), 64)?.len())
    }

    fn speaker(&self, name: &str) -> Result<Option<Speaker>, Error> {
        let holders = |term: &str, limit| self.connection.holders(self.ns.id, term, limit);
        if !holders(&postings::of_speaker(name), 1)?.is_empty() {
            return Ok(Some(Speaker { name: name.into(), role: None }));
        }
        let terms = Terms::of(name);
        let ids = holders(terms.iter().next().unwrap_or("-"), MENTIONS)?;
        let mut callers = Vec::new();
        for id in ids.iter().filter(|_| ids.len() >= MENTIONS / 2) {
            let mention = episodes::get(&**self.connection, self.ns.id, *id)?;
            let call = mention
                .filter(|episode| episode.name.is_none() && addresses(&episode.outcome, name));
            callers.extend(call.and_then(|episode| episode.role));
        }
        let mostly =
            |role: Role| 2 * callers.iter().filter(|&&caller| caller == role).count() > ids.len();
        let sides = [(Role::User, Role::Assistant), (Role::Assistant, Role::User)];
        let called = sides
            .into_iter()
            .find(|&(caller, called)| mostly(caller) && !callers.contains(&called));
        Ok(called.map(|(_, role)| Speaker { name: name.into(), role: Some(role) }))
    }

    fn candidates(&mut self, cue: &Cue, query: &Query<'_>) -> Result<Vec<Candidate>, Error> {
        let (rarities, holders) =
            postings::search(&**self.connection, &self.ns, &cue.lookups(), POSTINGS)?;
        let mut pool = Pool::new(&**self.connection, self.ns.id, cue, rarities);
        let bounds = Some(query.times.clone()).filter(|times| *times != (i64::MIN..=i64::MAX));
        let period = cue.period.as_ref().map(|period| period.with_aftermath());
        // All times are searched too, because a summary's lines are older than the summary.
        self.gather(&mut pool, &holders, None)?;
        for times in bounds.iter().chain(&period) {
            self.gather(&mut pool, &holders, Some(times))?;
        }
        // The latest word on a subject may be outside every ranking, behind its many older versions.
        let newest =
            episodes::page(&**self.connection, self.ns.id, Cursor::Before(i64::MAX), NEWEST)?;
        let newest: Vec<i64> = newest.iter().map(|episode| episode.id).collect();
        pool.read_ahead(&newest)?;
        newest.iter().try_for_each(|&id| pool.fetch(id).map(drop))?;
        pool.add_neighbours()?;

        let mut candidates: Vec<Candidate> = pool.found.into_values().flatten().collect();
        candidates.retain(|found| query.times.contains(&found.hit.episode.time));
        for found in &mut candidates {
            found.presence = (query.presence)(&found.hit.episode);
            found.sources = turns::sources(&**self.connection, &found.hit.episode)?;
        }
        Ok(candidates)
    }
}
