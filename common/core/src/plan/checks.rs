//! What every run is held to before a kernel starts.

use std::fmt;

use opwright_simd::CACHE_LINE;

use super::Plan;
use crate::dtype::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;
use crate::param::Kind;
use crate::value::Value;
use crate::view::{View, ViewMut};
use crate::{ensure, overlap};

impl Plan {
    /// All the checks of a run on an accelerator. Returns the first cache line of the workspace.
    pub(super) fn check_on_device(
        &self,
        args: &[Value<View>],
        outputs: &[ViewMut],
        workspace: &ViewMut,
    ) -> Result<*mut u8> {
        ensure!(workspace.is_dense(), Shape, "workspace", "dense memory", format!("{workspace:?}"));
        check_device("workspace", workspace, self.hardware.device())?;
        self.check_layouts(args, outputs, workspace.bytes())?;
        self.check_alignment(args, outputs)?;
        self.check_overlap(args, outputs, workspace.view())?;
        Ok(workspace.as_mut_ptr().map_addr(|address| address.next_multiple_of(CACHE_LINE)))
    }

    /// An accelerator faults on an element that straddles its own size.
    fn check_alignment(&self, args: &[Value<View>], outputs: &[ViewMut]) -> Result<()> {
        let check = |name: &str, view: &View| {
            let (address, size) = (view.as_ptr(), view.dtype().size());
            let expected = || format!("an address on the device that is a multiple of {size}");
            let aligned = view.is_empty() || address.addr().is_multiple_of(size);
            ensure!(aligned, Unsupported, name, expected(), format!("{address:?}"));
            Ok(())
        };
        for (param, value) in self.definition.params.iter().zip(args) {
            value.tensors().iter().try_for_each(|view| check(param.name, view))?;
        }
        self.definition
            .outputs_for(args)
            .zip(outputs)
            .try_for_each(|(output, view)| check(output.name, &view.view()))
    }

    pub(super) fn check_layouts(
        &self,
        args: &[Value<View>],
        outputs: &[ViewMut],
        workspace: usize,
    ) -> Result<()> {
        ensure!(args.len() == self.args.len(), Type, "arguments", self.args.len(), args.len());
        ensure!(outputs.len() == self.outputs.len(), Type, "outputs", self.outputs.len(), outputs.len());
        for ((param, expected), given) in self.definition.params.iter().zip(&self.args).zip(args) {
            let same = match (expected, given) {
                (Value::Tensor(layout), Value::Tensor(view)) => layout == view.layout(),
                (Value::Tensors(layouts), Value::Tensors(views)) => {
                    layouts.iter().eq(views.iter().map(View::layout))
                }
                (_, Value::Tensors(_)) => false,
                _ => *expected == given.map(|view| *view.layout()),
            };
            ensure!(same, Shape, param.name, planned(expected), given);
            let writable =
                !matches!(param.kind, Kind::Updated(_)) || given.tensors().iter().all(View::is_updated);
            ensure!(writable, Type, param.name, "a tensor that can be written", "one that is read-only");
        }
        for ((output, expected), given) in self.definition.outputs_for(args).zip(&self.outputs).zip(outputs) {
            ensure!(
                *expected == **given,
                Shape,
                output.name,
                planned(&format!("{expected:?}")),
                format!("{given:?}")
            );
        }
        let needed = self.workspace_size;
        ensure!(workspace >= needed, Memory, "workspace", format!("at least {needed} bytes"), workspace);
        Ok(())
    }

    /// Nothing that is written may share memory with anything else, unless the definition says so.
    pub(super) fn check_overlap(
        &self,
        args: &[Value<View>],
        outputs: &[ViewMut],
        workspace: View,
    ) -> Result<()> {
        let inputs = || {
            let values = self.definition.params.iter().zip(args);
            let used = values.filter(|(param, value)| {
                !param.is_placeholder(value.tensors().iter().map(|view| view.shape()))
            });
            used.flat_map(|(param, value)| value.tensors().iter().map(move |view| (param, view)))
        };
        let results = || self.definition.outputs_for(args).zip(outputs);
        let check = |name: &str, written: &View, may_replace: &[&str]| {
            let refusal = "memory of its own";
            for (param, input) in inputs().filter(|(_, input)| !std::ptr::eq(*input, written)) {
                let replaces = || {
                    may_replace.contains(&param.name)
                        && (input.as_ptr(), input.layout()) == (written.as_ptr(), written.layout())
                };
                let allowed = !overlap::between(written, input) || replaces();
                ensure!(allowed, Overlap, name, refusal, format!("some that overlaps {}", param.name));
            }
            for (other, view) in results().filter(|(other, _)| other.name != name) {
                let apart = !overlap::between(written, &view.view());
                ensure!(apart, Overlap, name, refusal, format!("some that overlaps {}", other.name));
            }
            Ok(())
        };
        results().try_for_each(|(output, view)| check(output.name, &view.view(), output.may_replace))?;
        let mut updated = inputs().filter(|(param, _)| matches!(param.kind, Kind::Updated(_)));
        let replaced = |kind: Kind| kind.accepts().map_or(&[][..], |accepts| accepts.may_replace);
        updated.try_for_each(|(param, view)| check(param.name, view, replaced(param.kind)))?;
        if workspace.is_empty() { Ok(()) } else { check("workspace", &workspace, &[]) }
    }
}

pub(super) fn planned(what: &dyn fmt::Display) -> String {
    format!("{what}, as planned")
}

/// Nothing is ever moved between devices.
pub(super) fn check_device(name: &str, tensor: &Layout, device: Device) -> Result<()> {
    let own = tensor.device();
    ensure!(own == device, Unsupported, name, format!("a tensor on {device}"), format!("one on {own}"));
    Ok(())
}

/// The error for an operator that has no such `step` for an accelerator.
pub(super) fn lacking(step: &str, device: Device) -> Error {
    let expected = format!("tensors on the cpu, as this operator has no {step}");
    Error::new(ErrorKind::Unsupported, "device", expected, device)
}
