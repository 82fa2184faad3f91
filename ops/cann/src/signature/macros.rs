//! The macro that declares entry points.

/// Declares a struct of arguments for the lowering, another over arrays for the reference, and a `Definition` for
/// each [`Version`](super::Version).
///
/// A parameter is `field "C name": kind(detail)`. After the name, `mut` drops C's `const` and `float` stands for
/// `double`. `= (value)` is what Python and the versions that lack it get; in C a number is always passed. `= null`
/// makes it optional, and it is then `None` for a null, for an empty array, and for tensors that are empty or have
/// no axes, unless they are [meant](super::Given::get). [`or_scalar`](crate::host::or_scalar) and
/// [`or_empty`](crate::host::or_empty) make exceptions.
///
/// | Kind | Meaning |
/// |---|---|
/// | `tensor(ACCEPTS)`, `tensors(ACCEPTS)` | read |
/// | `output(ACCEPTS)`, `outputs(ACCEPTS)` | written, perhaps only in part |
/// | `updated(ACCEPTS)` | read and written |
/// | `value(Type)` | an `Attribute` |
/// | `scalar()`, `group()` | an `aclScalar`; the name of an `HcclComm` |
///
/// A field that the lowering does not read is a warning, unless its line ends in `=> Ignored` or `=> Reserved`: see
/// [`Role`](super::Role). Lowerings and samples name parameters by their fields, and errors are translated to each
/// version's names.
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
            $field:ident $name:literal $($spelling:ident)?: $kind:ident $detail:tt $(= $default:tt)? $(=> $role:ident)?,
        )+}
        lower: $lower:path,
        reference: $reference:path,
        samples: $samples:path,
    ) => {
        arguments! {
            $Args of $crate::lowering::Operand<'a>, $crate::lowering::List<'a>;
            $($(#[doc = stringify!($role)] #[expect(dead_code, reason = "its role says so")])?
            $field: $kind $detail $(= $default)?,)+
        }
        arguments! {
            #[allow(dead_code, reason = "a reference needs only what the results depend on")]
            $Values of &'a opwright_core::reference::Array, &'a [&'a opwright_core::reference::Array];
            $($field: $kind $detail $(= $default)?,)+
        }

        impl $Args<'static> {
            const DOC: &'static str = concat!($($doc, "\n"),+);
            const FIELDS: [$crate::signature::Field; [$($name),+].len()] = [$($crate::signature::Field::new(
                stringify!($field),
                parameter!(spelling $($spelling)?),
                [$($crate::signature::Role::$role,)? $crate::signature::Role::Used][0],
                opwright_core::Param::new(
                    $name,
                    concat!($($about),+),
                    parameter!(kind $kind $detail),
                    parameter!(default $kind $detail $($default)?),
                ),
            )),+];
        }

        $(
            #[doc = concat!("The definition of `", $symbol, "`.")]
            pub static $STATIC: opwright_core::Definition = {
                use opwright_core::{Definition, EntryPoint, Param, Spelling, Steps};
                use $crate::lowering::Program;
                use $crate::signature::{Field, Given, Version};

                const VERSION: Version = [$($version,)? Version::ALL][0];
                const PLACES: [Option<usize>; $Args::FIELDS.len()] = VERSION.places(&$Args::FIELDS);
                const FIELDS: [Field; Version::count(&PLACES)] = VERSION.select(&$Args::FIELDS);
                const PARAMS: [Param; FIELDS.len()] = Field::params(FIELDS);
                const SPELLINGS: [Spelling; FIELDS.len()] = Field::spellings(FIELDS);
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
                    entry_point: Some(EntryPoint::new(stringify!($STATIC), $header, &SPELLINGS)),
                    steps: Steps::new(
                        // There are no outputs to infer, and the lowering checks the rest as it is planned.
                        |_| Ok(Vec::new()),
                        |args, _, hardware| {
                            Field::check(&FIELDS, &Given::new(&PARAMS, args), args)?;
                            let mut steps = $crate::lowering::Steps::planning(hardware);
                            $lower(&$Args::read(&$STATIC, &PLACES, args), &mut steps)
                                .map_err(|error| Field::translate(&FIELDS, error))?;
                            Ok(Box::new(steps.into_program()))
                        },
                        |args, _, program, context, mut workspace| {
                            let program: &Program = program.downcast_ref().expect("a plan holds its own tiling");
                            let mut steps = program.start(context, workspace.reborrow());
                            $lower(&$Args::read(&$STATIC, &PLACES, args), &mut steps)
                                .map_err(|error| Field::translate(&FIELDS, error))
                        },
                        |args| {
                            let mut results = $crate::reference::Results::new(&FIELDS, args);
                            $reference(&$Values::read(&$STATIC, &PLACES, args), &mut results);
                            Ok(results.into_vec())
                        },
                        |draw| $samples(draw).into_iter().filter_map(|case| case.for_version(&FIELDS)).collect(),
                    ),
                }
            };
        )+
    };
}

/// A struct of arguments, whose tensors and lists have these types.
macro_rules! arguments {
    (
        $(#[$meta:meta])* $Args:ident of $Tensor:ty, $List:ty;
        $($(#[$field_meta:meta])* $field:ident: $kind:ident $detail:tt $(= $default:tt)?,)+
    ) => {
        $(#[$meta])*
        pub(crate) struct $Args<'a> {
            $($(#[$field_meta])* pub(crate) $field: parameter!(type $Tensor, $List, $kind $detail $($default)?),)+
            /// The version that was called.
            #[allow(dead_code, reason = "most versions differ only in their parameters")]
            pub(crate) definition: &'static opwright_core::Definition,
        }

        impl<'a> $Args<'a> {
            /// `places` says where each field's value is, if the version has it.
            fn read<S: $crate::signature::Source<'a, Tensor = $Tensor, List = $List>>(
                definition: &'static opwright_core::Definition,
                places: &[Option<usize>],
                values: &'a [opwright_core::Value<S>],
            ) -> Self {
                let given = $crate::signature::Given::new(definition.params, values);
                let mut values = places.iter().map(|place| place.and_then(|place| given.get(place)));
                Self {
                    $($field: {
                        let value = values.next().flatten().map(|value| parameter!(read S, value, $kind $detail));
                        parameter!(complete value $($default)?)
                    },)+
                    definition,
                }
            }
        }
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

    (spelling) => { opwright_core::Spelling::Usual };
    (spelling mut) => { opwright_core::Spelling::Mutable };
    (spelling float) => { opwright_core::Spelling::Float };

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

    (read $S:ty, $value:ident, value($type:ty)) => { $crate::signature::attribute::<$S, $type>($value) };
    (read $S:ty, $value:ident, scalar()) => { $value.map(|_| ()) };
    (read $S:ty, $value:ident, group()) => { $crate::signature::attribute::<$S, opwright_core::Handle>($value) };
    (read $S:ty, $value:ident, tensors $detail:tt) => { <$S>::list($value.tensors()) };
    (read $S:ty, $value:ident, outputs $detail:tt) => { <$S>::list($value.tensors()) };
    (read $S:ty, $value:ident, $kind:ident $detail:tt) => { $value.tensors()[0].tensor() };

    (complete $value:ident) => { $value.expect("the definition has checked every argument") };
    (complete $value:ident null) => { $value };
    (complete $value:ident ($default:expr)) => { $value.unwrap_or($default) };
}
