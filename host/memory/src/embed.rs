//! The interfaces of the embedder and the reranker, and helpers for vectors.

use crate::Error;

/// A sentence embedder.
pub trait Embed: Send + Sync {
    /// Equal for two embedders only if their vectors can be compared.
    fn identity(&self) -> Result<String, Error>;
    /// One vector for each text, all of one width. The store scales them to length 1.
    fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>, Error>;
    /// Whether it knows the script of `text`. If not, its vector for that text means nothing.
    fn reads(&self, _text: &str) -> Result<bool, Error> {
        Ok(true)
    }
}

/// A cross-encoder, which reads a cue together with each passage.
pub trait Rerank: Send + Sync {
    /// Logits on the scale of the MS MARCO models: about -11 for an unrelated passage, and 10 for a
    /// plain answer. To bound its time it may score only the first passages, and it scores none if
    /// it does not know the cue's script.
    fn score(&self, cue: &str, passages: &[String]) -> Result<Vec<f32>, Error>;
}

/// Embeds `texts`, then validates and normalises the vectors. An empty list loads no model.
pub(crate) fn unit_vectors(embedder: &dyn Embed, texts: &[String]) -> Result<Vec<Vec<f32>>, Error> {
    if texts.is_empty() {
        return Ok(Vec::new());
    }
    let texts: Vec<&str> = texts.iter().map(String::as_str).collect();
    let mut vectors = embedder.embed(&texts)?;
    let width = vectors.first().map_or(0, Vec::len);
    let is_valid = |vector: &Vec<f32>| vector.len() == width && dot(vector, vector).is_finite();
    if vectors.len() != texts.len() || width == 0 || !vectors.iter().all(is_valid) {
        let message = format!("expected {} finite vectors of one width", texts.len());
        return Err(Error::Embedder(message));
    }
    for vector in &mut vectors {
        normalise(vector);
    }
    Ok(vectors)
}

pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Scales to length 1, unless it is 0.
pub(crate) fn normalise(vector: &mut [f32]) {
    let length = dot(vector, vector).sqrt().max(f32::MIN_POSITIVE);
    for value in vector {
        *value /= length;
    }
}
