//! Copying, rotating, spilling and restoring pages.

use std::mem;

use ws_core::{BackendError, PageId, SpilledPage};

use super::{Element, LINE, Line, Page, Pool};
use crate::ops::{Rotation, rotate_pair};
use crate::thread_pool::ThreadPool;

/// A KV entry that the adapter made, and where it goes.
pub(crate) struct SynthesisedKv {
    pub page: PageId,
    pub entry: usize,
    /// The layer's [`ws_core::ModelSpec::layer_in_page`].
    pub page_layer: usize,
    /// `[kv_heads, head_dim]`, after RoPE.
    pub keys: Vec<f32>,
    /// `[kv_heads, head_dim]`.
    pub values: Vec<f32>,
    pub bias: f32,
}

/// A pool, whatever type its KV is kept in. A page that was never written holds zeros.
pub(crate) trait Pages {
    fn copy(&mut self, source: PageId, target: PageId);

    /// Rotates every key of these distinct pages by the angles of the rotation's first token.
    fn rotate_keys(&mut self, thread_pool: &ThreadPool, pages: &[PageId], rotation: &Rotation);

    fn spill(&mut self, page: PageId) -> SpilledPage;

    fn restore(&mut self, spilled: &SpilledPage, page: PageId) -> Result<(), BackendError>;
}

pub(crate) fn foreign_page() -> BackendError {
    BackendError::Unsupported("expected a page that this backend spilled, found another's".into())
}

impl<E: Element> Pool<E> {
    pub fn insert(&mut self, entry: SynthesisedKv) {
        let SynthesisedKv { page, entry, page_layer, keys, values, bias } = entry;
        self.allocate_page(page).biases[page_layer].0.as_flattened_mut()[entry] = bias;
        self.write_entry(page, entry, page_layer, &E::narrow(keys), &E::narrow(values));
    }
}

impl<E: Element> Pages for Pool<E> {
    fn copy(&mut self, source: PageId, target: PageId) {
        if source != target {
            let contents = self.allocate_page(source).clone();
            *self.allocate_page(target) = contents;
        }
    }

    fn rotate_keys(&mut self, thread_pool: &ThreadPool, pages: &[PageId], rotation: &Rotation) {
        let head_lines = self.head_lines();
        // The pages are taken out of the pool so that threads can borrow them separately.
        let mut taken: Vec<Page<E>> =
            pages.iter().map(|&page| mem::take(self.allocate_page(page))).collect();
        thread_pool.for_each(taken.iter_mut(), |page| {
            for head in page.lines.chunks_exact_mut(head_lines) {
                rotate_head(head, rotation);
            }
        });
        for (&page, contents) in pages.iter().zip(taken) {
            self.pages[page as usize] = contents;
        }
    }

    fn spill(&mut self, page: PageId) -> SpilledPage {
        let contents: Page<E> = self.allocate_page(page).clone();
        let bytes =
            size_of_val(contents.lines.as_slice()) + size_of_val(contents.biases.as_slice());
        SpilledPage { pool: self.kind, bytes, contents: Box::new(contents) }
    }

    fn restore(&mut self, spilled: &SpilledPage, page: PageId) -> Result<(), BackendError> {
        let target = self.allocate_page(page);
        match spilled.contents.downcast_ref::<Page<E>>() {
            Some(contents)
                if contents.lines.len() == target.lines.len()
                    && contents.biases.len() == target.biases.len() =>
            {
                target.lines.copy_from_slice(&contents.lines);
                target.biases.copy_from_slice(&contents.biases);
                Ok(())
            }
            _ => Err(foreign_page()),
        }
    }
}

fn rotate_head<E: Element>(head: &mut [Line<E>], rotation: &Rotation) {
    for ([first, second], angle) in rotation.first_angles() {
        let (mut xs, mut ys) = (E::widen_line(&head[first]), E::widen_line(&head[second]));
        for entry in 0..LINE {
            (xs[entry], ys[entry]) = rotate_pair(xs[entry], ys[entry], angle);
        }
        E::narrow_line(&xs, &mut head[first]);
        E::narrow_line(&ys, &mut head[second]);
    }
}
