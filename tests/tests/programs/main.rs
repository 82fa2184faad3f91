//! Programs give the bits of their calls run one by one, on any executor, and refuse what would be unsound.

mod decoder;
mod ranks;
mod refusals;
mod results;
mod threads;
