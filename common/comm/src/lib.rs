//! Groups of ranks that exchange bytes. Transports only move them: every sum is the operators' own.
//!
//! A collective is a [`Session`] of *rounds*. In a round each rank fills its outbox and posts a part
//! of it to every rank. Up to [`DEPTH`] rounds are on their way at once, so a rank can compute the
//! next while one travels, and ranks need not keep in step. Over shared memory the outbox is the very
//! memory that the others read, so nothing is copied.
//!
//! ```
//! use std::time::Duration;
//! use opwright_comm::Group;
//!
//! let name = format!("example {}", std::process::id());
//! let rank = |rank: usize| -> opwright_core::Result<Vec<u8>> {
//!     let group = Group::local(&name, rank, 2, Duration::from_secs(30))?;
//!     let mut session = group.begin(format_args!("a greeting of one byte"), 0)?;
//!     session.outbox()?[0] = 10 + rank as u8;
//!     session.post(|_from, _to| 0..1)?;
//!     let inbox = session.receive()?;
//!     let heard = vec![inbox.from(0)[0], inbox.from(1)[0]];
//!     session.finish()?;
//!     Ok(heard)
//! };
//! std::thread::scope(|scope| {
//!     scope.spawn(|| assert_eq!(rank(1), Ok(vec![10, 11])));
//!     assert_eq!(rank(0), Ok(vec![10, 11]));
//! });
//! ```

mod group;
mod interrupt;
mod link;
mod local;
mod member;
mod messages;
#[cfg(feature = "mpi")]
mod mpi;
mod opening;
mod session;
mod transport;

pub use group::Group;
pub use link::Inbox;
pub use messages::{Messenger, Mishap};
pub use session::Session;
pub use transport::{DEPTH, OUTBOX, fingerprint};
