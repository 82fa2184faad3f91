//! The look-ups of `accelerate`'s guards. Between two kernels each would miss the caches several times over.

use opwright_simd::{CACHE_LINE, prefetch};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyString, PyTuple};

/// The word of a dictionary in which CPython keeps the address of its entries. Were it another, only speed
/// would suffer.
const ENTRIES_WORD: usize = 4;
/// Enough for the attributes of a module.
const ENTRIES_LINES: usize = 8;

/// Whether every check passes. `checks` is a run of `table, key, test, expected`.
///
/// The subject of a check is `table.get(key)`, with `own` for a table of `None`. By `test`, `expected` must be
/// the subject itself (`None`), that attribute of it (a string), or its type (`type`). With `bool`, the subject
/// must be false, as an empty table of hooks is, and `expected` is only prefetched.
#[pyfunction]
pub(crate) fn checks_pass(checks: &Bound<PyTuple>, own: &Bound<PyDict>) -> PyResult<bool> {
    let py = checks.py();
    prefetch_operands(checks)?;
    for start in (0..checks.len()).step_by(4) {
        let table = checks.get_borrowed_item(start)?;
        let key = checks.get_borrowed_item(start + 1)?;
        let test = checks.get_borrowed_item(start + 2)?;
        let expected = checks.get_borrowed_item(start + 3)?;

        let found =
            if table.is_none() { own.get_item(key)? } else { table.cast::<PyDict>()?.get_item(key)? };
        let subject = found.unwrap_or_else(|| py.None().into_bound(py));
        let passes = if test.is_none() {
            subject.is(expected)
        } else if let Ok(name) = test.cast::<PyString>() {
            subject.getattr_opt(name)?.is_some_and(|attribute| attribute.is(expected))
        } else if test.is(py.get_type::<PyBool>()) {
            !subject.is_truthy()?
        } else {
            subject.get_type_ptr().cast() == expected.as_ptr()
        };
        if !passes {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Makes the misses overlap: first those of the objects, then those of the tables' entries.
fn prefetch_operands(checks: &Bound<PyTuple>) -> PyResult<()> {
    for index in 0..checks.len() {
        let object = checks.get_borrowed_item(index)?.as_ptr();
        prefetch(object);
        prefetch(object.wrapping_byte_add(ENTRIES_WORD * size_of::<usize>()));
    }
    for start in (0..checks.len()).step_by(4) {
        if let Ok(table) = checks.get_borrowed_item(start)?.cast::<PyDict>() {
            // SAFETY: a dictionary is at least six words long, and holding the GIL keeps it from changing.
            let entries = unsafe { table.as_ptr().cast::<*const u8>().add(ENTRIES_WORD).read() };
            (0..ENTRIES_LINES).for_each(|line| prefetch(entries.wrapping_add(line * CACHE_LINE)));
        }
    }
    Ok(())
}
