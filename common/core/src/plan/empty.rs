//! The one rule for tensors that have no elements. They take no memory, so their other axes may be of any length,
//! and a loop over those would never end.
//!
//! A call that writes no element is *idle*: it is checked, and then has no phases and no workspace. In any other
//! call, an empty tensor may have no more rows than the call's size warrants.

use crate::definition::Definition;
use crate::ensure;
use crate::error::Result;
use crate::layout::Layout;
use crate::param::Kind;
use crate::tiling::{Phase, Tiling};
use crate::value::Value;

/// An empty tensor may always have this many rows.
const MOST_EMPTY_ROWS: usize = 1 << 24;

/// The tiling of an idle call.
pub(super) struct Idle;

impl Tiling for Idle {
    fn phases(&self) -> Vec<Phase> {
        Vec::new()
    }
}

/// Whether the call is idle. Fails if it is not, and has an empty tensor with too many rows.
pub(crate) fn is_idle(definition: &Definition, args: &[Value<Layout>], outputs: &[Layout]) -> Result<bool> {
    let inputs = || {
        let values = definition.params.iter().zip(args);
        values.flat_map(|(param, value)| value.tensors().iter().map(move |layout| (param.name, layout)))
    };
    let tensors = || inputs().chain(definition.outputs_for(args).map(|output| output.name).zip(outputs));
    if !tensors().any(|(_, layout)| layout.is_empty()) {
        return Ok(false);
    }

    let largest = tensors().map(|(_, layout)| layout.len()).max().unwrap_or(0);
    let has_effect = |kind: Kind| match kind {
        // Its indices are checked even if it has nowhere to write.
        Kind::Updated(_) => largest > 0,
        // The other ranks wait for this one.
        kind => matches!(kind, Kind::Handle(_)),
    };
    if outputs.iter().all(Layout::is_empty) && !definition.params.iter().any(|param| has_effect(param.kind)) {
        return Ok(true);
    }
    let most = largest.max(MOST_EMPTY_ROWS);
    for (name, layout) in tensors().filter(|(_, layout)| layout.is_empty()) {
        let rows: usize = layout.shape().iter().take_while(|&&extent| extent > 0).product();
        ensure!(rows <= most, Shape, name, format!("at most {most} rows, as it has no elements"), layout);
    }
    Ok(false)
}
