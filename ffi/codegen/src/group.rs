//! What ships beside the operators that take a group: the functions that make one, and their headers.

use crate::{File, Kind, Operator};

/// The C functions.
pub const SYMBOLS: [&str; 5] =
    ["owGroupCreateLocal", "owGroupCreateMpi", "owGroupGetRank", "owGroupGetWorldSize", "owGroupDestroy"];

/// Whether the operator needs all this.
pub fn is_taken_by(operator: &Operator) -> bool {
    operator.params.iter().any(|param| matches!(&param.kind, Kind::Handle { handle } if handle == "Group"))
}

/// A header that is written by hand.
pub(crate) struct Header {
    path: &'static str,
    text: &'static str,
}

pub(crate) const C: Header =
    Header { path: "aclnnop/ow_group.h", text: include_str!("../handles/ow_group.h") };
pub(crate) const CPP: Header =
    Header { path: "opwright/group.hpp", text: include_str!("../handles/group.hpp") };

impl Header {
    /// The line that includes it, if the operator needs it.
    pub(crate) fn include(&self, operator: &Operator) -> String {
        if is_taken_by(operator) { format!("#include \"{}\"\n", self.path) } else { String::new() }
    }

    /// The file, if any of the operators needs it.
    pub(crate) fn file(&self, operators: &[Operator]) -> Option<File> {
        operators.iter().any(is_taken_by).then(|| File::new(self.path, self.text))
    }
}
