//! The one error type.

use std::fmt::Display;

/// The result of anything in opwright that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong. Each language maps it to its own statuses or exceptions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A required argument was left out.
    Missing,
    /// An argument has the wrong dtype, or is the wrong sort of thing.
    Type,
    /// A tensor has the wrong shape or strides.
    Shape,
    /// An attribute, or the header of a packed weight, is not acceptable.
    Value,
    /// An index or a length inside a tensor is out of range.
    Index,
    /// Memory that is written overlaps other memory of the call.
    Overlap,
    /// The request is sound, but this build or device cannot do it.
    Unsupported,
    /// Memory could not be allocated, or the workspace is too small.
    Memory,
    /// Another rank of a group has died, is late or has refused the call, or the transport has failed.
    Communication,
    /// A GPU, its driver or its library is missing or has failed.
    Device,
}

/// Names the operator, the argument, what was expected and what came.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{}: expected {}, got {}",
    .0.operator.map(|name| format!("{name}: ")).unwrap_or_default(), .0.argument, .0.expected, .0.got)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    operator: Option<&'static str>,
    argument: String,
    expected: String,
    got: String,
}

impl Error {
    /// An error that reads "`argument`: expected `expected`, got `got`".
    #[cold]
    pub fn new(kind: ErrorKind, argument: impl Display, expected: impl Display, got: impl Display) -> Self {
        let (argument, expected, got) = (argument.to_string(), expected.to_string(), got.to_string());
        Self(Box::new(Details { kind, operator: None, argument, expected, got }))
    }

    /// Names the operator that was called. Plans do this for the errors that pass through them.
    #[doc(hidden)]
    #[must_use]
    pub fn in_operator(mut self, name: &'static str) -> Self {
        self.0.operator = Some(name);
        self
    }

    /// Names the argument, for an error from code that could not know it.
    #[doc(hidden)]
    #[must_use]
    pub fn of_argument(mut self, name: impl Display) -> Self {
        self.0.argument = name.to_string();
        self
    }

    /// Calls a tensor by the name that another language has for it.
    #[doc(hidden)]
    #[must_use]
    pub fn renaming(mut self, from: &str, to: &str) -> Self {
        (self.0.argument, self.0.got) = (self.0.argument.replace(from, to), self.0.got.replace(from, to));
        self
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The operator that was called, if the error came from one.
    pub fn operator(&self) -> Option<&'static str> {
        self.0.operator
    }

    /// The argument at fault.
    pub fn argument(&self) -> &str {
        &self.0.argument
    }
}

/// Returns an error unless a condition holds: `ensure!(condition, Kind, argument, expected, got)`.
/// The message is only built on failure.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $argument:expr, $expected:expr, $got:expr $(,)?) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::new($crate::ErrorKind::$kind, $argument, $expected, $got));
        }
    };
}

/// "a, b or c".
pub(crate) fn alternatives<T: Display>(items: &[T]) -> String {
    let words: Vec<String> = items.iter().map(T::to_string).collect();
    match words.split_last() {
        Some((last, rest @ [_, ..])) => format!("{} or {last}", rest.join(", ")),
        _ => words.concat(),
    }
}
