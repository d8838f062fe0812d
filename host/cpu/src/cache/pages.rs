//! What is done to a pool's pages outside attention.

use std::mem;

use ws_core::{BackendError, PageId, SpilledPage};

use super::{Element, LINE, Line, Page, Pool};
use crate::ops::{Rotation, turn};
use crate::thread_pool::ThreadPool;

/// An entry that no token made, and where it goes.
pub(crate) struct Synthesised {
    pub page: PageId,
    pub entry: usize,
    /// The layer's [`ws_core::ModelSpec::layer_in_page`].
    pub rank: usize,
    /// `[kv_heads, head_dim]`, after RoPE.
    pub keys: Vec<f32>,
    /// `[kv_heads, head_dim]`.
    pub values: Vec<f32>,
    pub bias: f32,
}

/// A pool, whatever type its KV is kept in. A page that was never written holds zeros.
pub(crate) trait Pages {
    fn copy(&mut self, source: PageId, target: PageId);

    /// Turns every key of these pages, which are distinct, as the rotation turns its first token.
    fn turn_keys(&mut self, thread_pool: &ThreadPool, pages: &[PageId], rotation: &Rotation);

    fn spill(&mut self, page: PageId) -> SpilledPage;

    fn restore(&mut self, spilled: &SpilledPage, page: PageId) -> Result<(), BackendError>;
}

pub(crate) fn foreign_page() -> BackendError {
    BackendError::Unsupported("expected a page that this backend spilled, found another's".into())
}

impl<E: Element> Pool<E> {
    pub fn insert(&mut self, entry: Synthesised) {
        let Synthesised { page, entry, rank, keys, values, bias } = entry;
        self.commit_page(page).biases[rank].0.as_flattened_mut()[entry] = bias;
        self.write_entry(page, entry, rank, &E::narrow(keys), &E::narrow(values));
    }
}

impl<E: Element> Pages for Pool<E> {
    fn copy(&mut self, source: PageId, target: PageId) {
        if source != target {
            let contents = self.commit_page(source).clone();
            *self.commit_page(target) = contents;
        }
    }

    fn turn_keys(&mut self, thread_pool: &ThreadPool, pages: &[PageId], rotation: &Rotation) {
        let head_lines = self.head_lines();
        // Out of the pool, each page can go to a thread of its own.
        let mut taken: Vec<Page<E>> =
            pages.iter().map(|&page| mem::take(self.commit_page(page))).collect();
        thread_pool.for_each(taken.iter_mut(), |page| {
            for head in page.lines.chunks_exact_mut(head_lines) {
                turn_head(head, rotation);
            }
        });
        for (&page, contents) in pages.iter().zip(taken) {
            self.pages[page as usize] = contents;
        }
    }

    fn spill(&mut self, page: PageId) -> SpilledPage {
        let contents: Page<E> = self.commit_page(page).clone();
        let bytes =
            size_of_val(contents.lines.as_slice()) + size_of_val(contents.biases.as_slice());
        SpilledPage { pool: self.kind, bytes, contents: Box::new(contents) }
    }

    fn restore(&mut self, spilled: &SpilledPage, page: PageId) -> Result<(), BackendError> {
        let target = self.commit_page(page);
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

fn turn_head<E: Element>(head: &mut [Line<E>], rotation: &Rotation) {
    for ([first, second], by) in rotation.first_turns() {
        let (mut xs, mut ys) = (E::widen_line(&head[first]), E::widen_line(&head[second]));
        for entry in 0..LINE {
            (xs[entry], ys[entry]) = turn(xs[entry], ys[entry], by);
        }
        E::narrow_line(&xs, &mut head[first]);
        E::narrow_line(&ys, &mut head[second]);
    }
}
