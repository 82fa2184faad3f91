//! The tensors of a run. The calls have been checked against each other, given that these lie apart.

use super::Program;
use crate::ensure;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;
use crate::view::{View, ViewMut};

/// The tensors of one run of a [`Program`]. They have the layouts that were recorded.
#[derive(Default)]
pub struct Bindings<'b, 'a> {
    /// One for each [`Recorder::input`](super::Recorder::input), in order.
    pub inputs: &'b [View<'a>],
    /// One for each [`Recorder::updated`](super::Recorder::updated), in order.
    pub updated: &'b mut [ViewMut<'a>],
    /// One for each output of [`Recorder::finish`](super::Recorder::finish), in order.
    pub outputs: &'b mut [ViewMut<'a>],
}

/// A tensor's lowest address, the one past its highest, and its position in [`Program::tensors`].
type Extent = [usize; 3];

impl Program<'_> {
    /// The scratch memory that [`Program::check`] takes.
    pub(super) fn check_bytes(&self) -> usize {
        (self.updated.len() + self.outputs.len() + self.inputs.len() + self.constants.len())
            * size_of::<Extent>()
    }

    /// Those that are written come first.
    fn tensors<'b>(&'b self, bindings: &'b Bindings) -> impl Iterator<Item = View<'b>> {
        let written = bindings.updated.iter().chain(&*bindings.outputs).map(ViewMut::view);
        written.chain(bindings.inputs.iter().copied()).chain(self.constants.iter().copied())
    }

    fn name_of(&self, mut position: usize) -> String {
        for (kind, layouts) in
            [("updated", &self.updated), ("outputs", &self.outputs), ("inputs", &self.inputs)]
        {
            if position < layouts.len() {
                return format!("{kind}[{position}]");
            }
            position -= layouts.len();
        }
        "a constant".into()
    }

    pub(super) fn check(&self, bindings: &Bindings, workspace: &mut [u8]) -> Result<()> {
        check_layouts("inputs", &self.inputs, bindings.inputs.iter().map(View::layout))?;
        check_layouts("updated", &self.updated, bindings.updated.iter().map(|view| &**view))?;
        check_layouts("outputs", &self.outputs, bindings.outputs.iter().map(|view| &**view))?;

        let refuse = |name: String, other: usize| {
            let got = format!("some that overlaps {}", self.name_of(other));
            Err(Error::new(ErrorKind::Overlap, name, "memory of its own", got))
        };
        let extents = || {
            self.tensors(bindings).enumerate().filter(|(_, view)| !view.is_empty()).map(|(position, view)| {
                let (origin, reach) = (view.as_ptr().addr(), view.reach());
                [origin.wrapping_add_signed(reach.start), origin.wrapping_add_signed(reach.end), position]
            })
        };
        let own = workspace.as_ptr_range();
        if let Some([.., other]) =
            extents().find(|&[low, high, _]| low < own.end.addr() && own.start.addr() < high)
        {
            return refuse("workspace".into(), other);
        }

        // In the order of their addresses, each need only be compared with what has reached furthest so far.
        let sorted = bytemuck::pod_align_to_mut::<u8, Extent>(workspace).1;
        let count = sorted.iter_mut().zip(extents()).map(|(to, extent)| *to = extent).count();
        sorted[..count].sort_unstable();
        let written = self.updated.len() + self.outputs.len();
        let [mut furthest, mut furthest_written] = [(0, 0); 2];
        for &[low, high, position] in &sorted[..count] {
            let (end, other) = if position < written { furthest } else { furthest_written };
            if low < end {
                return refuse(self.name_of(position.min(other)), position.max(other));
            }
            furthest = furthest.max((high, position));
            if position < written {
                furthest_written = (high, position);
            }
        }
        Ok(())
    }
}

fn check_layouts<'a>(
    name: &str,
    recorded: &[Layout],
    given: impl ExactSizeIterator<Item = &'a Layout>,
) -> Result<()> {
    ensure!(given.len() == recorded.len(), Type, name, format!("{} tensors", recorded.len()), given.len());
    for (index, (recorded, given)) in recorded.iter().zip(given).enumerate() {
        let expected = || format!("{recorded:?}, as recorded");
        ensure!(recorded == given, Shape, format!("{name}[{index}]"), expected(), format!("{given:?}"));
    }
    Ok(())
}
