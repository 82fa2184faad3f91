//! What ships beside the operators that take a group: the functions that make one, and their headers.

use crate::{File, Kind, Operator, Param};

/// The C functions.
pub const SYMBOLS: [&str; 5] =
    ["owGroupCreateLocal", "owGroupCreateMpi", "owGroupGetRank", "owGroupGetWorldSize", "owGroupDestroy"];

/// Whether the operator needs all this. CANN's take the name of an `HcclComm` instead.
pub fn is_taken_by(operator: &Operator) -> bool {
    operator.entry_point.is_none() && is_collective(operator)
}

/// Whether the operator takes a group, in either way.
pub fn is_collective(operator: &Operator) -> bool {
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
    /// Declares the operator's handles: a group by including this header, and any other by its tag.
    pub(crate) fn declarations(&self, operator: &Operator) -> String {
        let declare = |param: &Param| match &param.kind {
            Kind::Handle { handle } if handle == "Group" => format!("#include \"{}\"\n", self.path),
            Kind::Handle { handle } => format!("\nstruct ow{handle};\n"),
            _ => String::new(),
        };
        operator.params.iter().map(declare).collect()
    }

    /// The file, if any of the operators needs it.
    pub(crate) fn file(&self, operators: &[Operator]) -> Option<File> {
        operators.iter().any(is_taken_by).then(|| File::new(self.path, self.text))
    }
}
