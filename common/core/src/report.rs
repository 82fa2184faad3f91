//! A bad index that a kernel on an accelerator has met: the tags that it stores, and the error that they stand for.

use std::fmt::Display;
use std::ptr::{from_ref, with_exposed_provenance};

use crate::definition::Definition;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::Report;

impl Report {
    pub(crate) fn new(
        words: u64,
        definition: &'static Definition,
        expectation: &'static [&'static str; 2],
    ) -> Self {
        let [definition, expectation] =
            [from_ref(definition).expose_provenance(), from_ref(expectation).expose_provenance()];
        Self { words, definition: definition as u64, expectation: expectation as u64 }
    }

    /// The error in the three words, if there is one. `culprit` is what has skipped the index.
    ///
    /// # Safety
    /// Each tag must be zero, or that of a report of this process.
    pub(crate) unsafe fn read(
        [index, definition, expectation]: [u64; 3],
        culprit: impl Display,
    ) -> Result<()> {
        let definition = with_exposed_provenance::<Definition>(definition as usize);
        let expectation = with_exposed_provenance::<[&str; 2]>(expectation as usize);
        // SAFETY: each is null or the address of a static.
        let (Some(definition), Some([argument, expected])) =
            (unsafe { (definition.as_ref(), expectation.as_ref()) })
        else {
            return Ok(());
        };
        let got = format!("{}, which {culprit} has skipped", index as i64);
        Err(Error::new(ErrorKind::Index, argument, expected, got).in_operator(definition.name))
    }
}
