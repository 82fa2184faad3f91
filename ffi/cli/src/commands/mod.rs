//! The commands that fit in one file each.

pub mod check;
pub mod info;
pub mod list;
pub mod plan;
pub mod run;
pub mod verify;
