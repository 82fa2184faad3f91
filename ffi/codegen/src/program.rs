//! What every bundle has for programs, whichever operators it holds.

use crate::File;

/// The C functions.
pub const SYMBOLS: [&str; 6] = [
    "owProgramAddCall",
    "owProgramAddSlot",
    "owProgramCreate",
    "owProgramDestroy",
    "owProgramFinish",
    "owProgramRun",
];

/// Where the headers go, from the include folder. The second is in `ffi/cpp/include`.
pub(crate) const C_PATH: &str = "aclnnop/ow_program.h";
pub(crate) const CPP_PATH: &str = "opwright/program.hpp";

pub(crate) fn c_header() -> File {
    File::new(C_PATH, include_str!("../handles/ow_program.h"))
}
