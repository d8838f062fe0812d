//! Matrices, their products, and arithmetic that the compiler can vectorise.

mod grid;
mod product;
mod vector;

pub use self::grid::{Grid, Shape};
pub use self::product::{View, add_product, set_product};
pub(crate) use self::vector::wide;
pub use self::vector::{exp, flushed, largest, sigmoid, softplus, sum, widest};
pub use crate::ops::{add_scaled, dot};
