//! Programs on tensors that C or C++ describes.
//!
//! A run takes slices of views and may not allocate, so those are kept at the start of the caller's workspace.

use std::ops::Range;

use opwright::{
    Bindings, Context, Definition, Error, ErrorKind, Program, Result, Slot, Value, View, ViewMut,
};

/// The tensors of a run, by their kind.
const KINDS: [&str; 3] = ["inputs", "updated", "outputs"];

/// A finished program, whose constants are the caller's memory.
pub struct ForeignProgram(pub Program<'static>);

impl ForeignProgram {
    /// The bytes that a run needs, with any alignment and any contents.
    pub fn workspace_size(&self) -> usize {
        self.table_bytes() + self.0.workspace_size()
    }

    fn counts(&self) -> [usize; 3] {
        [self.0.inputs().len(), self.0.updated().len(), self.0.outputs().len()]
    }

    fn table_bytes(&self) -> usize {
        const { assert!(size_of::<View>() == size_of::<ViewMut>() && align_of::<View>() == align_of::<ViewMut>()) };
        self.counts().iter().sum::<usize>() * size_of::<View>() + align_of::<View>()
    }

    /// Runs it on the inputs, the updated tensors and the outputs in `tensors`.
    ///
    /// # Safety
    /// The constants must be readable. So must the elements of what `view` returns for a tensor, which must be the same
    /// each time, and writable unless it is an input. `workspace` must be null, or have `size` writable bytes.
    pub unsafe fn run<T>(
        &self,
        context: &Context,
        tensors: [&[T]; 3],
        view: impl Fn(&T) -> Result<View<'static>>,
        workspace: *mut u8,
        size: usize,
    ) -> Result<()> {
        let prepare = || {
            self.check(tensors, &view, workspace, size)?;
            let mut next = workspace.map_addr(|address| address.next_multiple_of(align_of::<View>()));
            let [inputs, updated, outputs] = tensors;
            let writable = |tensor: &T| {
                // SAFETY: the caller promises the elements, and the program checks for overlap before it runs.
                view(tensor).and_then(|view| unsafe { ViewMut::from_raw(view.as_ptr().cast_mut(), *view) })
            };
            // SAFETY: the table has room for as many views as were counted, and no tensor overlaps it.
            unsafe {
                Ok(Bindings {
                    inputs: store(&mut next, "inputs", inputs.iter().map(&view))?,
                    updated: store(&mut next, "updated", updated.iter().map(writable))?,
                    outputs: store(&mut next, "outputs", outputs.iter().map(writable))?,
                })
            }
        };
        let bindings = prepare().inspect_err(|error| self.0.refuse(error))?;
        // SAFETY: `check` saw that the caller lends these bytes after the table, and that no tensor overlaps them.
        let rest = unsafe {
            std::slice::from_raw_parts_mut(workspace.add(self.table_bytes()), self.0.workspace_size())
        };
        self.0.run(context, bindings, rest)
    }

    /// What must hold before the workspace is written.
    fn check<T>(
        &self,
        tensors: [&[T]; 3],
        view: impl Fn(&T) -> Result<View<'static>>,
        workspace: *mut u8,
        size: usize,
    ) -> Result<()> {
        let needed = self.workspace_size();
        if workspace.is_null() {
            return Err(Error::new(ErrorKind::Missing, "workspace", "a pointer", "null"));
        }
        if size < needed {
            return Err(Error::new(ErrorKind::Memory, "workspace", format!("at least {needed} bytes"), size));
        }
        let used = workspace.addr()..workspace.addr().saturating_add(needed);
        let overlap = |other: &str| {
            let got = format!("some that overlaps {other}");
            Err(Error::new(ErrorKind::Overlap, "workspace", "memory of its own", got))
        };
        for ((kind, count), tensors) in KINDS.into_iter().zip(self.counts()).zip(tensors) {
            if tensors.len() != count {
                return Err(Error::new(ErrorKind::Type, kind, format!("{count} tensors"), tensors.len()));
            }
            for (index, tensor) in tensors.iter().enumerate() {
                let name = || format!("{kind}[{index}]");
                let view = view(tensor).map_err(|error| error.of_argument(name()))?;
                if Slot::of(&view).is_some() {
                    return Err(Error::new(
                        ErrorKind::Value,
                        name(),
                        "a tensor in memory",
                        "a slot of a program",
                    ));
                }
                if reaches(&view, &used) {
                    return overlap(&name());
                }
            }
        }
        if self.0.constants().iter().any(|constant| reaches(constant, &used)) {
            return overlap("a constant");
        }
        Ok(())
    }
}

/// The slots that the outputs of a recorded call describe.
pub fn output_slots(definition: &Definition, args: &[Value<View>], outputs: &[ViewMut]) -> Result<Vec<Slot>> {
    let mut names = definition.outputs_for(args).map(|output| output.name);
    let slot = |view: &ViewMut| {
        let name = names.next().unwrap_or("outputs");
        let expected = "a slot, as each run has tensors of its own to write";
        let in_memory = || Error::new(ErrorKind::Type, name, expected, "a tensor in memory");
        Slot::of(&view.view()).ok_or_else(|| in_memory().in_operator(definition.name))
    };
    outputs.iter().map(slot).collect()
}

fn reaches(view: &View, addresses: &Range<usize>) -> bool {
    let (origin, reach) = (view.as_ptr().addr(), view.reach());
    !view.is_empty()
        && origin.wrapping_add_signed(reach.start) < addresses.end
        && addresses.start < origin.wrapping_add_signed(reach.end)
}

/// Writes `views` at `next`, and moves it past them.
///
/// # Safety
/// `next` must be aligned, and have room for them that nothing else uses for `'a`.
unsafe fn store<'a, V>(
    next: &mut *mut u8,
    kind: &str,
    views: impl Iterator<Item = Result<V>>,
) -> Result<&'a mut [V]> {
    let first = next.cast::<V>();
    let mut count = 0;
    for view in views {
        let view = view.map_err(|error| error.of_argument(format!("{kind}[{count}]")))?;
        // SAFETY: the caller promises the room.
        unsafe { first.add(count).write(view) };
        count += 1;
    }
    *next = first.wrapping_add(count).cast();
    // SAFETY: that many have just been written.
    Ok(unsafe { std::slice::from_raw_parts_mut(first, count) })
}
