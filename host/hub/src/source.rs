//! How a model on the hub is named: `OWNER/NAME[:QUANT][@REVISION]`.

use ws_core::files::hf_folder::is_plain_name;

/// Every part is safe in a path and in a URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Source<'a> {
    /// `OWNER/NAME`.
    pub id: &'a str,
    /// Picks one of the repository's GGUF files, by a part of its name or by all of it.
    pub quant: Option<&'a str>,
    /// A branch, a tag or a commit.
    pub revision: &'a str,
}

impl<'a> Source<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (rest, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (id, quant) =
            rest.split_once(':').map_or((rest, None), |(id, quant)| (id, Some(quant)));
        let (owner, name) = id.split_once('/')?;
        let is_file = |quant: &str| quant.ends_with(".gguf") && is_plain_path(quant);
        let is_valid = [owner, name].into_iter().all(is_plain_name)
            && quant.is_none_or(|quant| is_plain_name(quant) || is_file(quant))
            && is_plain_path(revision)
            && (quant.is_some() || !text.ends_with(".gguf"));
        is_valid.then_some(Self { id, quant, revision })
    }
}

pub(super) fn is_plain_path(path: &str) -> bool {
    path.split('/').all(is_plain_name)
}
