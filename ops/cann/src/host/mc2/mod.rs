//! Operators over a group of W ranks.

pub(crate) mod experts;
pub(crate) mod products;
mod routes;
