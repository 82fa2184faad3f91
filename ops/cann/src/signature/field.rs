//! One parameter of an operator, and what becomes of its argument.

use opwright_core::{Error, Kind, Layout, Param, Placeholders, Result, Spelling, Value, ensure};

use super::Given;
use crate::host::unsupported;

#[derive(Clone, Copy)]
pub(crate) struct Field {
    /// What lowerings and samples call it.
    pub(crate) name: &'static str,
    pub(crate) spelling: Spelling,
    pub(crate) role: Role,
    pub(crate) param: Param,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// The lowering reads it.
    Used,
    /// It changes no result in CANN either, so any value will do.
    Ignored,
    /// Only its default has a known meaning, and any other value is refused.
    Reserved,
}

impl Field {
    pub(crate) const fn new(name: &'static str, spelling: Spelling, role: Role, mut param: Param) -> Self {
        if let Kind::Tensor(accepts) | Kind::Tensors(accepts) | Kind::Updated(accepts) = &mut param.kind {
            accepts.placeholders = match (role, accepts.placeholders) {
                (Role::Ignored, _) => Placeholders::All,
                (_, Placeholders::None) => Placeholders::EmptyOrScalar,
                (_, chosen) => chosen,
            };
        }
        Self { name, spelling, role, param }
    }

    pub(crate) const fn params<const N: usize>(fields: [Self; N]) -> [Param; N] {
        let mut params = [fields[0].param; N];
        let mut index = 0;
        while index < N {
            params[index] = fields[index].param;
            index += 1;
        }
        params
    }

    pub(crate) const fn spellings<const N: usize>(fields: [Self; N]) -> [Spelling; N] {
        let mut spellings = [Spelling::Usual; N];
        let mut index = 0;
        while index < N {
            spellings[index] = fields[index].spelling;
            index += 1;
        }
        spellings
    }

    /// Refuses reserved arguments that are not their defaults, and single numbers of the wrong dtype.
    pub(crate) fn check(fields: &[Self], given: &Given<Layout>, args: &[Value<Layout>]) -> Result<()> {
        for (place, Self { param, .. }) in fields.iter().enumerate() {
            let Some(accepts) = param.kind.accepts() else { continue };
            for number in
                given.get(place).iter().flat_map(|value| value.tensors()).filter(|tensor| tensor.rank() == 0)
            {
                ensure!(accepts.dtypes.contains(&number.dtype()), Type, param.name, param.kind, number);
            }
        }
        for (Self { param, .. }, value) in
            fields.iter().zip(args).filter(|(field, _)| field.role == Role::Reserved)
        {
            let is_null = match value {
                Value::Ints(array) => array.is_empty(),
                Value::Tensor(_) | Value::Tensors(_) => {
                    param.is_placeholder(value.tensors().iter().map(Layout::shape))
                }
                _ => false,
            };
            match param.default_value()? {
                default if is_null || *value == default => {}
                Value::Absent => return Err(unsupported(param.name, "null or empty", value)),
                default => return Err(unsupported(param.name, default, value)),
            }
        }
        Ok(())
    }

    /// Names the argument at fault as this version does.
    #[cold]
    pub(crate) fn translate(fields: &[Self], error: Error) -> Error {
        match fields.iter().find(|field| field.name == error.argument()) {
            Some(field) => error.of_argument(field.param.name),
            None => error,
        }
    }
}
