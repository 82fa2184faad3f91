//! What the checks on a GPU and on an NPU share: a call, moved to copies of its buffers.

use opwright_core::{Definition, Hardware, Plan, Result, Value, View, ViewMut};

/// Moves each view of a call to the `address` of its mirror on a GPU or an NPU, and plans for them.
///
/// # Safety
/// For `'a`, each address must have the view's whole reach around it, which only this call uses.
pub(super) unsafe fn plan_on_mirrors<'a>(
    definition: &'static Definition,
    args: &[Value<View>],
    outputs: &[ViewMut],
    hardware: &Hardware,
    mut address: impl FnMut(&View) -> Result<*mut u8>,
) -> Result<(Plan, Vec<Value<View<'a>>>, Vec<ViewMut<'a>>)> {
    // SAFETY: the caller's promise.
    let mut mirror = |view: &View| unsafe { ViewMut::from_raw(address(view)?, view.on(hardware.device())) };
    let mut argument = |view: &View| {
        let moved = mirror(view)?;
        // SAFETY: likewise.
        Ok(if view.is_updated() { unsafe { moved.into_updated() } } else { moved.into() })
    };
    let args = args.iter().map(|value| value.try_map(&mut argument)).collect::<Result<Vec<_>>>()?;
    let outputs = outputs.iter().map(|output| mirror(&output.view())).collect::<Result<Vec<_>>>()?;
    Ok((Plan::for_views(definition, &args, Some(&outputs), hardware)?, args, outputs))
}
