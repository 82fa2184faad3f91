//! Declaring an operator once, with each of its entry points as a selection from its parameters.

use opwright_core::reference::Array;
use opwright_core::{Error, Layout, Param, Value, View};

use crate::lowering::{List, Operand};

/// Declares a struct of arguments, a second name for it over arrays, and a `Definition` for each [`Version`].
///
/// A parameter is `field "C name": kind(detail)`. `mut` after the name drops C's `const`. `= null` makes it
/// optional. `= (value)` is what Python and the versions that lack it get; in C a number is always passed.
///
/// | Kind | Meaning |
/// |---|---|
/// | `tensor(ACCEPTS)`, `tensors(ACCEPTS)` | read |
/// | `output(ACCEPTS)`, `outputs(ACCEPTS)` | written, perhaps only in part |
/// | `updated(ACCEPTS)` | read and written |
/// | `value(Type)` | an `Attribute` |
/// | `scalar()`, `group()` | an `aclScalar`; the name of an `HcclComm` |
///
/// Lowerings and samples name parameters by their fields, and errors are translated to each version's names.
macro_rules! entry_points {
    (
        $(#[doc = $doc:literal])+
        struct $Args:ident, $Values:ident;
        formula: $formula:expr,
        versions {$(
            $(#[doc = $note:literal])*
            $STATIC:ident = $symbol:literal in $header:literal $(, $version:expr)?;
        )+}
        parameters {$(
            $(#[doc = $about:literal])+
            $field:ident $name:literal $($mutable:ident)?: $kind:ident $detail:tt $(= $default:tt)?,
        )+}
        lower: $lower:path,
        reference: $reference:path,
        samples: $samples:path,
    ) => {
        #[allow(dead_code, reason = "some parameters are only hints")]
        pub(crate) struct $Args<'a, T = $crate::lowering::Operand<'a>, L = $crate::lowering::List<'a>> {
            $(pub(crate) $field: parameter!(type T, L, $kind $detail $($default)?),)+
            /// The version that was called.
            pub(crate) definition: &'static opwright_core::Definition,
            borrow: std::marker::PhantomData<&'a (T, L)>,
        }

        pub(crate) type $Values<'a> =
            $Args<'a, &'a opwright_core::reference::Array, &'a [&'a opwright_core::reference::Array]>;

        impl<'a, T, L> $Args<'a, T, L> {
            /// `has` has a bit for each field, which is set if `values` has a value for it.
            fn read<S: $crate::signature::Source<'a, Tensor = T, List = L>>(
                definition: &'static opwright_core::Definition,
                has: u64,
                values: &'a [opwright_core::Value<S>],
            ) -> Self {
                let mut values = $crate::signature::spread(has, values);
                Self {
                    $($field: {
                        let value = values.next().flatten().map(|value| parameter!(read S, value, $kind $detail));
                        parameter!(complete value $($default)?)
                    },)+
                    definition,
                    borrow: std::marker::PhantomData,
                }
            }
        }

        impl $Args<'static> {
            const DOC: &'static str = concat!($($doc, "\n"),+);
            const FIELDS: &'static [$crate::signature::Field] = &[$($crate::signature::Field {
                name: stringify!($field),
                mutable: !stringify!($($mutable)?).is_empty(),
                param: opwright_core::Param::new(
                    $name,
                    concat!($($about),+),
                    parameter!(kind $kind $detail),
                    parameter!(default $kind $detail $($default)?),
                ),
            }),+];
        }

        $(
            #[doc = concat!("The definition of `", $symbol, "`.")]
            pub static $STATIC: opwright_core::Definition = {
                use opwright_core::{Definition, EntryPoint, Param, Steps};
                use $crate::lowering::Program;
                use $crate::signature::{Field, Version};

                const VERSION: Version = [$($version,)? Version::ALL][0];
                const HAS: u64 = VERSION.has($Args::FIELDS);
                const FIELDS: [Field; HAS.count_ones() as usize] = VERSION.select($Args::FIELDS);
                const PARAMS: [Param; FIELDS.len()] = Field::params(FIELDS);
                const MUTABLE: [bool; FIELDS.len()] = Field::mutability(FIELDS);
                const NOTE: &str = concat!($($note, "\n"),*);
                const DOC: [u8; $Args::DOC.len() + NOTE.len()] = $crate::signature::join($Args::DOC, NOTE);
                let Ok(doc) = str::from_utf8(&DOC) else { panic!("two strings make a string") };
                Definition {
                    name: $symbol,
                    family: env!("CARGO_PKG_NAME"),
                    doc,
                    formula: $formula,
                    params: &PARAMS,
                    outputs: &[],
                    needs: &[],
                    experimental: false,
                    entry_point: Some(EntryPoint::new(stringify!($STATIC), $header, &MUTABLE)),
                    steps: Steps::new(
                        // There are no outputs to infer, and the lowering checks the rest as it is planned.
                        |_| Ok(Vec::new()),
                        |args, _, hardware| {
                            let mut steps = $crate::lowering::Steps::planning(hardware);
                            $lower(&$Args::read(&$STATIC, HAS, args), &mut steps)
                                .map_err(|error| Field::translate(&FIELDS, error))?;
                            Ok(Box::new(steps.into_program()))
                        },
                        |args, _, program, context, mut workspace| {
                            let program: &Program = program.downcast_ref().expect("a plan holds its own tiling");
                            let mut steps = program.start(context, workspace.reborrow());
                            $lower(&$Args::read(&$STATIC, HAS, args), &mut steps)
                                .map_err(|error| Field::translate(&FIELDS, error))
                        },
                        |args| {
                            let mut results = $crate::reference::Results::new(&FIELDS, args);
                            $reference(&$Args::read(&$STATIC, HAS, args), &mut results);
                            Ok(results.into_vec())
                        },
                        |draw| $samples(draw).into_iter().filter_map(|case| case.for_version(&FIELDS)).collect(),
                    ),
                }
            };
        )+
    };
}

/// The parts of [`entry_points!`] that depend on a parameter's kind.
macro_rules! parameter {
    (type $T:ty, $L:ty, $kind:ident $detail:tt null) => { Option<parameter!(type $T, $L, $kind $detail)> };
    (type $T:ty, $L:ty, value($type:ty) $($default:tt)?) => { $type };
    (type $T:ty, $L:ty, scalar()) => { opwright_core::Value<()> };
    (type $T:ty, $L:ty, group()) => { opwright_core::Handle };
    (type $T:ty, $L:ty, tensors $detail:tt) => { $L };
    (type $T:ty, $L:ty, outputs $detail:tt) => { $L };
    (type $T:ty, $L:ty, $kind:ident $detail:tt) => { $T };

    (kind tensor($accepts:expr)) => { opwright_core::Kind::Tensor($accepts) };
    (kind tensors($accepts:expr)) => { opwright_core::Kind::Tensors($accepts) };
    (kind output($accepts:expr)) => { opwright_core::Kind::Updated($accepts.output(false)) };
    (kind outputs($accepts:expr)) => { opwright_core::Kind::Updated($accepts.output(true)) };
    (kind updated($accepts:expr)) => { opwright_core::Kind::Updated($accepts) };
    (kind value($type:ty)) => { <$type as opwright_core::Attribute>::KIND };
    (kind scalar()) => { opwright_core::Kind::Scalar };
    (kind group()) => { opwright_core::Kind::Handle("Group") };

    (default $kind:ident $detail:tt) => { None };
    (default $kind:ident $detail:tt null) => { Some(|| opwright_core::Value::Absent) };
    (default value($type:ty) ($default:expr)) => {
        Some(|| <$type as opwright_core::Field<_>>::into_value($default))
    };

    (read $S:ty, $value:ident, value($type:ty)) => { $crate::signature::field::<$S, $type>($value) };
    (read $S:ty, $value:ident, scalar()) => { $value.map(|_| ()) };
    (read $S:ty, $value:ident, group()) => { $crate::signature::field::<$S, opwright_core::Handle>($value) };
    (read $S:ty, $value:ident, tensors $detail:tt) => { <$S>::list($value.tensors()) };
    (read $S:ty, $value:ident, outputs $detail:tt) => { <$S>::list($value.tensors()) };
    (read $S:ty, $value:ident, $kind:ident $detail:tt) => { $value.tensors()[0].tensor() };

    (complete $value:ident) => { $value.expect("the definition has checked every argument") };
    (complete $value:ident null) => { $value };
    (complete $value:ident ($default:expr)) => { $value.unwrap_or($default) };
}

/// One parameter of an operator.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub(crate) name: &'static str,
    pub(crate) mutable: bool,
    pub(crate) param: Param,
}

impl Field {
    pub(crate) const fn params<const N: usize>(fields: [Self; N]) -> [Param; N] {
        let (mut params, mut index) = ([fields[0].param; N], 0);
        while index < N {
            (params[index], index) = (fields[index].param, index + 1);
        }
        params
    }

    pub(crate) const fn mutability<const N: usize>(fields: [Self; N]) -> [bool; N] {
        let (mut mutable, mut index) = ([false; N], 0);
        while index < N {
            (mutable[index], index) = (fields[index].mutable, index + 1);
        }
        mutable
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

/// How one entry point differs from the whole list of its operator's parameters. Each list names fields.
#[derive(Clone, Copy)]
pub(crate) struct Version {
    /// What it lacks, with spaces between the names.
    pub(crate) without: &'static str,
    /// What may not be null in it, though other versions lack it.
    pub(crate) requiring: &'static str,
    /// What it declares without `const`, unlike the other versions.
    pub(crate) unconst: &'static str,
    /// What it has other names for.
    pub(crate) renaming: &'static [(&'static str, &'static str)],
    /// Whether its names lack the suffix `Optional`.
    pub(crate) bare: bool,
}

impl Version {
    pub(crate) const ALL: Self = Self::without("");

    pub(crate) const fn without(fields: &'static str) -> Self {
        Self { without: fields, requiring: "", unconst: "", renaming: &[], bare: false }
    }

    pub(crate) const fn requiring(self, fields: &'static str) -> Self {
        Self { requiring: fields, ..self }
    }

    pub(crate) const fn unconst(self, fields: &'static str) -> Self {
        Self { unconst: fields, ..self }
    }

    pub(crate) const fn renaming(self, renaming: &'static [(&'static str, &'static str)]) -> Self {
        Self { renaming, ..self }
    }

    pub(crate) const fn bare(self) -> Self {
        Self { bare: true, ..self }
    }

    /// A bit for each field that it has.
    pub(crate) const fn has(self, fields: &[Field]) -> u64 {
        !named(self.without, fields) & ((1 << fields.len()) - 1)
    }

    pub(crate) const fn select<const N: usize>(self, all: &[Field]) -> [Field; N] {
        let (mut selected, mut left, required) = ([all[0]; N], self.has(all), named(self.requiring, all));
        while left != 0 {
            let (index, mut other) = (left.trailing_zeros() as usize, 0);
            let field = &mut selected[N - left.count_ones() as usize];
            *field = all[index];
            field.mutable |= named(self.unconst, all) >> index & 1 == 1;
            if required >> index & 1 == 1 {
                field.param.default = None;
            }
            let (stem, suffix) =
                field.param.name.split_at(field.param.name.len().saturating_sub("Optional".len()));
            if self.bare && same(suffix, "Optional") {
                field.param.name = stem;
            }
            while other < self.renaming.len() {
                if named(self.renaming[other].0, all) == 1 << index {
                    field.param.name = self.renaming[other].1;
                }
                other += 1;
            }
            left &= left - 1;
        }
        selected
    }
}

/// A bit for each of `fields` that is among `names`. Any other name stops the build.
const fn named(mut names: &str, fields: &[Field]) -> u64 {
    let mut bits = 0;
    while !names.is_empty() {
        let (mut len, mut index) = (0, 0);
        while len < names.len() && names.as_bytes()[len] != b' ' {
            len += 1;
        }
        let (name, rest) = names.split_at(len);
        while !same(fields[index].name, name) {
            index += 1;
        }
        (bits, names) = (bits | 1 << index, rest.trim_ascii_start());
    }
    bits
}

const fn same(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b)
}

/// The bytes of both strings.
pub(crate) const fn join<const N: usize>(first: &str, second: &str) -> [u8; N] {
    let mut bytes = [0; N];
    let (head, tail) = bytes.split_at_mut(first.len());
    head.copy_from_slice(first.as_bytes());
    tail.copy_from_slice(second.as_bytes());
    bytes
}

/// For each field, its value unless the version lacks it or it is null.
pub(crate) fn spread<S>(has: u64, values: &[Value<S>]) -> impl Iterator<Item = Option<&Value<S>>> {
    let mut values = values.iter();
    (0..u64::BITS).map(move |bit| {
        if has >> bit & 1 == 1 { values.next().filter(|value| !matches!(value, Value::Absent)) } else { None }
    })
}

pub(crate) fn field<S: Clone, F: opwright_core::Field<S>>(value: &Value<S>) -> F {
    F::from_value(value).expect("the definition has checked every argument")
}

/// What stands for a tensor in a definition's functions, and what the struct of arguments makes of it.
pub(crate) trait Source<'a>: opwright_core::Operand + Clone {
    type Tensor;
    type List;

    fn tensor(&'a self) -> Self::Tensor;
    fn list(members: &'a [Self]) -> Self::List;
}

impl<'a> Source<'a> for Layout {
    type Tensor = Operand<'a>;
    type List = List<'a>;

    fn tensor(&self) -> Operand<'a> {
        Operand::planned(*self)
    }

    fn list(members: &'a [Self]) -> List<'a> {
        List::planned(members)
    }
}

impl<'a, 'v: 'a> Source<'a> for View<'v> {
    type Tensor = Operand<'a>;
    type List = List<'a>;

    fn tensor(&self) -> Operand<'a> {
        Operand::running(*self)
    }

    fn list(members: &'a [Self]) -> List<'a> {
        List::running(members)
    }
}

impl<'a, 'v: 'a> Source<'a> for &'v Array {
    type Tensor = &'a Array;
    type List = &'a [&'a Array];

    fn tensor(&self) -> &'a Array {
        self
    }

    fn list(members: &'a [Self]) -> Self::List {
        members
    }
}
