//! What happens to every request before its route sees it.

mod access;
mod auth;
mod origin;
mod unread;

pub(super) use self::access::observe;
pub use self::auth::Caller;
pub(super) use self::auth::authenticate;
pub(super) use self::origin::check_origin;
pub(super) use self::unread::close_if_unread;
