//! One namespace's FAISS index.

use faiss::index::IndexImpl;
use faiss::index::autotune::ParameterSpace;
use faiss::{Idx, Index, MetricType};

use crate::Error;

/// Up to this many live episodes are scanned exactly. More get an HNSW graph, which needs no
/// training and takes one vector at a time.
pub(super) const MAX_SCANNED: usize = 10_000;
const GRAPH: &str = "HNSW32,Flat";
const EF_CONSTRUCTION: u32 = 64;
const EF_SEARCH: u32 = 256;

/// Vectors of length 1, and their episodes. It only grows: the database says which are still live.
pub(crate) struct VectorIndex {
    pub(super) faiss: IndexImpl,
    /// The episode id at each of FAISS's positions, in ascending order.
    pub(super) ids: Vec<i64>,
    pub(super) is_graph: bool,
}

impl VectorIndex {
    /// An empty index that is scanned.
    pub(super) fn flat(width: usize) -> Result<Self, Error> {
        Self::new(width, "Flat")
    }

    /// An empty graph.
    pub(super) fn graph(width: usize) -> Result<Self, Error> {
        let (graph, space) = (Self::new(width, GRAPH)?, ParameterSpace::new()?);
        space.set_index_parameter(&graph.faiss, "efConstruction", EF_CONSTRUCTION)?;
        space.set_index_parameter(&graph.faiss, "efSearch", EF_SEARCH)?;
        Ok(graph)
    }

    fn new(width: usize, kind: &str) -> Result<Self, Error> {
        // At length 1, L2 ranks as the cosine does.
        let faiss = faiss::index_factory(width as u32, kind, MetricType::L2)?;
        Ok(Self { faiss, ids: Vec::new(), is_graph: kind == GRAPH })
    }

    /// The newest episode in it, or 0.
    pub(super) fn last_id(&self) -> i64 {
        self.ids.last().copied().unwrap_or(0)
    }

    /// Whether the vector at `position` is `vector`.
    pub(super) fn holds(&self, position: usize, vector: &[f32]) -> bool {
        let mut held = vec![0.0; vector.len()];
        self.faiss.reconstruct(Idx::new(position as u64), &mut held).is_ok() && held == vector
    }

    pub(super) fn add(&mut self, rows: &[(i64, Vec<f32>)]) -> Result<(), Error> {
        let mut values = Vec::new();
        for (_, vector) in rows {
            self.check(vector)?;
            values.extend_from_slice(vector);
        }
        self.faiss.add(&values)?;
        self.ids.extend(rows.iter().map(|&(id, _)| id));
        Ok(())
    }

    /// The ids of the `count` nearest episodes, best first; fewer when there are no more.
    pub(crate) fn nearest(&mut self, vector: &[f32], count: usize) -> Result<Vec<i64>, Error> {
        self.check(vector)?;
        let count = count.min(self.ids.len());
        if count == 0 {
            return Ok(Vec::new());
        }
        let labels = self.faiss.search(vector, count)?.labels;
        let positions = labels.into_iter().filter_map(Idx::get);
        Ok(positions.filter_map(|position| self.ids.get(position as usize).copied()).collect())
    }

    /// Checks a vector's length, because FAISS reads through a raw pointer without checking.
    fn check(&self, vector: &[f32]) -> Result<(), Error> {
        let (expected, found) = (self.faiss.d() as usize, vector.len());
        if found == expected && found > 0 {
            return Ok(());
        }
        Err(Error::Index(format!("expected a vector of {expected} numbers, found {found}")))
    }
}
