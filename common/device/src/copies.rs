//! Calling an operator on an accelerator with tensors that are in host memory.

use opwright_core::{Attempt, Definition, Kind, Result, Tensor, Value, View, ViewMut, ensure};

/// Uploads the arguments, makes the call, and downloads its outputs and the arguments that it has updated.
/// `T` is a tensor on the device, and `call` waits for its work.
pub(crate) fn call_with_copies<T>(
    definition: &Definition,
    args: &[Value<View>],
    upload: impl Fn(View) -> Result<T>,
    call: impl FnOnce(&[Value<View>]) -> Result<Vec<T>>,
    download: impl Fn(&T) -> Result<Tensor>,
) -> Result<Vec<Tensor>>
where
    for<'a> &'a T: Into<View<'a>>,
    for<'a> &'a mut T: Into<ViewMut<'a>>,
{
    let updated = || {
        let params = definition.params.iter().zip(args).enumerate();
        params.filter(|(_, (param, _))| matches!(param.kind, Kind::Updated(_)))
    };
    let writable = updated().try_for_each(|(_, (param, given))| {
        let writable = given.tensors().iter().all(View::is_updated);
        ensure!(writable, Type, param.name, "a tensor that can be written", "one that is read-only");
        Ok(())
    });
    let mut copies = Attempt::call(args).run(|| {
        writable.map_err(|error| error.in_operator(definition.name))?;
        args.iter().map(|value| value.try_map(|view| upload(*view))).collect::<Result<Vec<_>>>()
    })?;
    // SAFETY: the views go to this call alone.
    let outputs = call(&unsafe { definition.lend(&mut copies) })?;
    for (index, (_, given)) in updated() {
        for (given, copy) in given.tensors().iter().zip(copies[index].tensors()) {
            // SAFETY: this call was given the argument, and no kernel has had it.
            unsafe { given.updated() }.copy_from(download(copy)?.view())?;
        }
    }
    outputs.iter().map(download).collect()
}
