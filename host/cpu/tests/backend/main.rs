//! The backend's contract, on tiny random models.

mod isolation;
mod pages;
mod steps;
mod support;
mod workspace;
