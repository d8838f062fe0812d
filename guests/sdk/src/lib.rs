//! Write a guest for ws-host: implement [`Controller`], [`Searcher`], [`Gate`] or [`MemoryPolicy`],
//! and name the type in [`export!`].
//!
//! ```
//! use ws_guest::testing::FakeHost;
//! use ws_guest::{Controller, Result, Tick, decode, json};
//!
//! #[derive(serde::Deserialize)]
//! struct Limit {
//!     tokens: u32,
//! }
//!
//! impl Controller for Limit {
//!     type Options = Self;
//!
//!     fn start(options: Self) -> Result<Self> {
//!         Ok(options)
//!     }
//!
//!     fn step(&mut self, now: Tick) {
//!         if now.step + 1 >= self.tokens {
//!             decode::halt("long enough");
//!         }
//!     }
//! }
//!
//! ws_guest::export!(controller: Limit);
//!
//! let run = FakeHost::saying(&["Hello"]).run::<Limit>(json!({"tokens": 2})).unwrap();
//! assert_eq!(run.text, "He");
//! ```
//!
//! Built for `wasm32-unknown-unknown`, the functions of [`request`], [`observe`], [`decode`],
//! [`activations`], [`reply`], [`branches`], [`workspace`] and [`memory`] call the real host. Built
//! natively, they call the fake one in `testing`.

pub mod activations;
pub mod branches;
pub mod decode;
mod guest;
pub mod memory;
pub mod observe;
pub mod reply;
pub mod request;
#[cfg(not(target_arch = "wasm32"))]
pub mod testing;
mod types;
pub mod vectors;
#[cfg(target_arch = "wasm32")]
#[doc(hidden)]
pub mod wasm;
pub mod workspace;

pub use guest::{Controller, Error, Gate, MemoryPolicy, NoOptions, Result, Searcher};
pub use serde_json::json;
#[cfg(not(target_arch = "wasm32"))]
use testing::imports;
pub use types::{Admission, Episode, Hit, Message, Strength, Tick, Token};
#[cfg(target_arch = "wasm32")]
use wasm::imports;

/// Makes a type the crate's guest: `export!(controller: T)`, `export!(searcher: T)`,
/// `export!(gate: T)` or `export!(memory_policy: T)`. A crate has one.
#[macro_export]
macro_rules! export {
    (controller: $guest:ty) => {
        $crate::export!(@world controller, Controller, AsController, $guest);
    };
    (searcher: $guest:ty) => {
        $crate::export!(@world searcher, Searcher, AsSearcher, $guest);
    };
    (gate: $guest:ty) => {
        $crate::export!(@world gate, Gate, AsGate, $guest);
    };
    (memory_policy: $guest:ty) => {
        $crate::export!(@world memory_policy, MemoryPolicy, AsMemoryPolicy, $guest);
    };
    (@world $world:ident, $role:ident, $adapter:ident, $guest:ty) => {
        #[cfg(target_arch = "wasm32")]
        const _: () = {
            type WsGuestExport = $crate::wasm::$adapter<$guest>;
            $crate::wasm::$world::export!(WsGuestExport with_types_in $crate::wasm::$world);
            $crate::wasm::base::export!(WsGuestExport with_types_in $crate::wasm::base);
        };
        // Natively nothing is exported, but the type is checked and counts as used.
        #[cfg(not(target_arch = "wasm32"))]
        #[allow(dead_code)]
        const _: () = {
            let _ = <$guest as $crate::$role>::start;
        };
    };
}
