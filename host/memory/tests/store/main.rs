//! The store, through its facade, with a cheap embedder. `make test-rust` runs all but `files` and
//! `waiting` a second time, on PostgreSQL.

mod files;
mod folding;
mod log;
mod recalling;
mod support;
mod transfer;
mod waiting;
