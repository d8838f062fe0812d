//! Many items in flight at once, so that the engine batches them.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, anyhow};

/// Runs blocking work on each item, `concurrency` at a time, and keeps the order. After a failure
/// no more items are started.
pub fn map<T: Sync, R: Send>(
    items: &[T],
    concurrency: usize,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let worker = || -> Result<Vec<(usize, R)>> {
        let mut done = Vec::new();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { return Ok(done) };
            let result = work(item).inspect_err(|_| next.store(items.len(), Ordering::Relaxed));
            done.push((index, result?));
        }
    };
    let mut done = std::thread::scope(|scope| -> Result<Vec<(usize, R)>> {
        let mut threads = Vec::new();
        for _ in 0..concurrency.max(1).min(items.len()) {
            // The stack is large because guests are instantiated on it.
            threads
                .push(std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, worker)?);
        }
        let mut done = Vec::new();
        for thread in threads {
            done.extend(thread.join().map_err(|_| anyhow!("an item's thread panicked"))??);
        }
        Ok(done)
    })?;
    done.sort_by_key(|(index, _)| *index);
    Ok(done.into_iter().map(|(_, result)| result).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_keep_the_order_of_the_items() {
        let items: Vec<usize> = (0..100).collect();
        assert_eq!(map(&items, 7, |item| Ok(*item)).unwrap(), items);
    }

    #[test]
    fn one_failure_fails_the_whole() {
        let work = |item: &i32| if *item == 2 { Err(anyhow!("two")) } else { Ok(()) };
        assert_eq!(map(&[1, 2, 3], 2, work).unwrap_err().to_string(), "two");
    }
}
