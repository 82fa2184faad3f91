//! The operators of ops-transformer, and how each is served. The list of definitions and the manual's table are both
//! made from this.

use opwright_core::Definition;

/// One of CANN's operators.
pub struct Upstream {
    /// The family that it has in ops-transformer, or `math` for Add.
    pub family: &'static str,
    /// Its name there.
    pub name: &'static str,
    /// What serves it here.
    pub coverage: Coverage,
}

/// How an operator is served.
pub enum Coverage {
    /// By these versions of its C function.
    EntryPoints(&'static [&'static Definition]),
    /// No open caller shows its signature. These native operators compute it, as the note says.
    Native(&'static [&'static str], &'static str),
    /// It looks after the links between NPUs, so there is nothing for it to do.
    Housekeeping,
}

/// Declares a module's `OPERATORS`. Each is `family/name: Coverage`.
macro_rules! operators {
    ($($family:ident / $name:ident: $coverage:expr,)*) => {
        pub(crate) const OPERATORS: &[$crate::Upstream] = &[$($crate::Upstream {
            family: stringify!($family),
            name: stringify!($name),
            coverage: {
                use $crate::Coverage::*;
                $coverage
            },
        }),*];
    };
}

/// The entry point with this index among all.
const fn nth(families: &[&[Upstream]], mut index: usize) -> Option<&'static Definition> {
    let (mut family, mut operator) = (0, 0);
    while family < families.len() {
        if operator == families[family].len() {
            (family, operator) = (family + 1, 0);
            continue;
        }
        if let Coverage::EntryPoints(versions) = families[family][operator].coverage {
            if index < versions.len() {
                return Some(versions[index]);
            }
            index -= versions.len();
        }
        operator += 1;
    }
    None
}

pub(crate) const fn count(families: &[&[Upstream]]) -> usize {
    let mut count = 0;
    while nth(families, count).is_some() {
        count += 1;
    }
    count
}

pub(crate) const fn entry_points<const N: usize>(families: &[&[Upstream]]) -> [&'static Definition; N] {
    let mut all = [nth(families, 0).unwrap(); N];
    let mut index = 0;
    while let Some(definition) = nth(families, index) {
        all[index] = definition;
        index += 1;
    }
    all
}
