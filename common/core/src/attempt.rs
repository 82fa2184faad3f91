//! Telling the other ranks of a group that a collective has failed here before it could reach them.
//!
//! Otherwise they would take this rank's next call for the one that failed, and sum different requests.
//! Every layer that can fail wraps its work in an [`Attempt`]. Attempts nest, and a failure is told once.

use std::any::Any;
use std::cell::Cell;
use std::fmt::Display;

use crate::value::Value;

/// The other ranks of a group, as one rank sees them.
pub trait Peers: Any + Send + Sync {
    /// Whether there are any.
    fn exist(&self) -> bool;

    /// How many collectives this rank has begun or refused.
    fn turns(&self) -> u64;

    /// Has the others fail the collective whose turn it is.
    fn refuse(&self, failure: &dyn Display);

    /// Counts a step that takes no turn, such as making a plan, and tells the others if it has failed.
    fn prepared(&self, failure: Option<&dyn Display>);
}

/// What a [`Handle`](crate::Handle) holds if it is a group.
pub struct Membership(pub Box<dyn Peers>);

thread_local! {
    /// Whether this thread is inside an attempt that has a group.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Work on behalf of the groups among some arguments. Dropping it without [`Attempt::end`] is a failure.
pub struct Attempt<'a, T> {
    args: &'a [Value<T>],
    /// `None` if there is nobody to tell.
    purpose: Option<Purpose>,
    is_outermost: bool,
}

enum Purpose {
    /// With the groups' turns at its start.
    Call(u64),
    Preparation,
}

/// The groups that have other ranks. One that is given twice counts once.
fn groups<T>(args: &[Value<T>]) -> impl Iterator<Item = &dyn Peers> {
    let all = args.iter().filter_map(|value| match value {
        Value::Handle(handle) => handle.0.downcast_ref().map(|Membership(peers)| &**peers),
        _ => None,
    });
    all.clone()
        .enumerate()
        .filter(move |&(place, peers)| {
            peers.exist() && !all.clone().take(place).any(|earlier| std::ptr::addr_eq(earlier, peers))
        })
        .map(|(_, peers)| peers)
}

fn turns<T>(args: &[Value<T>]) -> Option<u64> {
    groups(args).map(Peers::turns).reduce(u64::wrapping_add)
}

impl<'a, T> Attempt<'a, T> {
    /// Starts one call, or a part of one.
    pub fn call(args: &'a [Value<T>]) -> Self {
        let purpose = turns(args).map(Purpose::Call);
        Self { args, is_outermost: purpose.is_some() && !INSIDE.replace(true), purpose }
    }

    /// Starts a step towards any number of later calls. Inside another attempt, it is a part of that one.
    pub fn preparation(args: &'a [Value<T>]) -> Self {
        let is_outermost = groups(args).next().is_some() && !INSIDE.replace(true);
        Self { args, purpose: is_outermost.then_some(Purpose::Preparation), is_outermost }
    }

    /// Ends it with the outcome of `work`.
    #[inline]
    pub fn run<R, E: Display>(self, work: impl FnOnce() -> Result<R, E>) -> Result<R, E> {
        let outcome = work();
        self.end(outcome.as_ref().err().map(|error| error as &dyn Display));
        outcome
    }

    /// Ends it, on the thread that started it.
    pub fn end(mut self, failure: Option<&dyn Display>) {
        self.report(failure);
    }

    fn report(&mut self, failure: Option<&dyn Display>) {
        let Some(purpose) = self.purpose.take() else { return };
        INSIDE.set(!self.is_outermost);
        match (purpose, failure) {
            (Purpose::Call(_), None) => {}
            // The others know of whatever has gone wrong since the call reached them.
            (Purpose::Call(start), _) if turns(self.args) != Some(start) => {}
            (Purpose::Call(_), Some(failure)) if groups(self.args).count() == 1 => {
                groups(self.args).for_each(|peers| peers.refuse(failure));
            }
            // Of several groups, only the operator knows on which it would have taken a turn.
            _ => groups(self.args).for_each(|peers| peers.prepared(failure)),
        }
    }
}

impl<T> Drop for Attempt<'_, T> {
    fn drop(&mut self) {
        self.report(Some(&"a call that could not start"));
    }
}
