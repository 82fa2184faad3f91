//! The one place where an operator is declared.

/// Declares an operator: its typed Rust call, and the [`Definition`](crate::Definition) from which
/// the other languages, the reference page and the conformance tests are generated.
///
/// A parameter is one of:
///
/// | Kind | Field | Meaning |
/// |---|---|---|
/// | `tensor(ACCEPTS)` | `T` | a tensor that is read; see [`Accepts`](crate::Accepts) |
/// | `updated(ACCEPTS)` | `T` | a tensor that is read and written in place |
/// | `tensors(ACCEPTS)` | `Arc<[T]>` | a list of tensors |
/// | `value(Type)` | `Type` | an [`Attribute`](crate::Attribute) |
/// | `handle("Name")` | [`Handle`](crate::Handle) | an opaque object |
///
/// An optional parameter without `= default` is an `Option`. Each is set by a method of its name,
/// so new ones break no caller. `T` is a [`Layout`](crate::Layout) in `host` and `tiling`, which
/// therefore cannot read tensors, and a [`View`](crate::View) in the kernel.
///
/// An `optional_outputs { name if flag: ... }` block may follow `outputs`. `needs: [...]` and
/// `experimental: true` may follow `formula`, and `cuda: tiling => kernel` may follow `cpu`.
/// After it may come `ascend: tiling => kernel`, or `ascend: tiling` alone.
/// An operator that takes no tensor puts `phantom: field` before `required`, as its struct has no other use for `T`.
/// The `add` crate is the shortest complete example.
#[macro_export]
macro_rules! operator {
    (
        $(#[doc = $doc:literal])+
        pub fn $name:ident -> $Args:ident, $DEFINITION:ident;
        formula: $formula:expr,
        $(needs: $needs:expr,)?
        $(experimental: $experimental:literal,)?
        $(phantom: $phantom:ident,)?
        required { $($(#[doc = $rdoc:literal])+ $required:ident: $rkind:ident $rdetail:tt,)+ }
        optional { $($(#[doc = $odoc:literal])+ $optional:ident: $okind:ident $odetail:tt $(= $default:expr)?,)* }
        outputs { $($(#[doc = $outdoc:literal])+ $output:ident: $outspec:expr,)* }
        $(optional_outputs { $($(#[doc = $extradoc:literal])+ $extra:ident if $flag:ident: $extraspec:expr,)+ })?
        infer: $infer:path,
        tiling: $tiling:path,
        cpu: $cpu:path,
        $(cuda: $cuda_tiling:path => $cuda:path,)?
        $(ascend: $npu_tiling:path $(=> $npu:path)?,)?
        reference: $reference:path,
        samples: $samples:path,
    ) => {
        $(#[doc = $doc])+
        #[doc = concat!("\n```text\n", $formula, "\n```\n")]
        $(#[doc = concat!("- `", stringify!($required), "`:", $($rdoc),+)])+
        #[doc = concat!("\nThe options are methods of [`", stringify!($Args), "`].")]
        #[allow(clippy::too_many_arguments, reason = "one for each required parameter")]
        pub fn $name<'a>($($required: $crate::__parameter!(argument 'a, $rkind $rdetail)),+) -> $Args<$crate::View<'a>> {
            $Args::new($($crate::__parameter!(convert $rkind, $required)),+)
        }

        #[doc = concat!("The arguments of [`", stringify!($name), "()`].")]
        #[must_use = "a call does nothing until it is run"]
        #[non_exhaustive]
        pub struct $Args<T> {
            $(pub(crate) $required: $crate::__parameter!(type T, $rkind $rdetail),)+
            $(pub(crate) $optional: $crate::__parameter!(optional T, $okind $odetail $($default)?),)*
            $($phantom: ::std::marker::PhantomData<T>,)?
        }

        impl<T: $crate::Operand> $Args<T> {
            #[allow(clippy::too_many_arguments, reason = "one for each required parameter")]
            pub(crate) fn new($($required: $crate::__parameter!(type T, $rkind $rdetail)),+) -> Self {
                Self {
                    $($required,)+
                    $($optional: $crate::__parameter!(default $($default)?),)*
                    $($phantom: ::std::marker::PhantomData,)?
                }
            }

            $(
                $(#[doc = $odoc])+
                $(#[doc = concat!("\nThe default is `", stringify!($default), "`.")])?
                pub fn $optional(mut self, $optional: $crate::__parameter!(setter T, $okind $odetail $($default)?)) -> Self {
                    self.$optional = $crate::__parameter!(set $okind, $optional);
                    self
                }
            )*

            fn into_values(self) -> [$crate::Value<T>; [$(stringify!($required),)+ $(stringify!($optional),)*].len()] {
                [$($crate::Field::into_value(self.$required),)+ $($crate::Field::into_value(self.$optional),)*]
            }

            fn from_values(values: &[$crate::Value<T>]) -> Self
            where
                T: Clone,
            {
                const CHECKED: &str = "the definition has checked every argument";
                let [$($required,)+ $($optional,)*] = values else { unreachable!("{CHECKED}") };
                Self {
                    $($required: $crate::Field::from_value($required).expect(CHECKED),)+
                    $($optional: $crate::Field::from_value($optional).expect(CHECKED),)*
                    $($phantom: ::std::marker::PhantomData,)?
                }
            }
        }

        impl<'a> $Args<$crate::View<'a>> {
            /// Plans, allocates and runs. Returns:
            $(#[doc = concat!("- `", stringify!($output), "`:", $($outdoc),+)])*
            #[allow(unused_parens, unused_mut, unused_variables, clippy::unused_unit, reason = "there may be one output, or none")]
            pub fn run(self, context: &$crate::Context) -> $crate::Result<($($crate::__parameter!(output $output)),*)> {
                let mut outputs = self.run_all(context)?.into_iter();
                $(let $output = outputs.next().expect("every required output is inferred");)*
                Ok(($($output),*))
            }

            /// As [`run`](Self::run), with the optional outputs that were asked for.
            pub fn run_all(self, context: &$crate::Context) -> $crate::Result<Vec<$crate::Tensor>> {
                $DEFINITION.call(context, &self.into_values())
            }

            /// Plans and runs into the caller's outputs, growing `workspace` if it has to.
            pub fn run_into<const N: usize>(
                self,
                context: &$crate::Context,
                mut outputs: [$crate::ViewMut; N],
                workspace: &mut $crate::Workspace,
            ) -> $crate::Result<()> {
                $DEFINITION.call_into(context, &self.into_values(), &mut outputs, workspace)
            }

            /// A reusable plan for these layouts and options. Outputs are dense unless their layouts are given.
            pub fn plan(
                self,
                hardware: &$crate::Hardware,
                outputs: Option<&[$crate::Layout]>,
            ) -> $crate::Result<$crate::Plan> {
                let args = self.into_values().iter().map(|value| value.map(|view| *view.layout())).collect();
                $crate::Plan::new(&$DEFINITION, args, outputs, hardware)
            }

            /// Adds the call to a program. Returns slots for what [`run`](Self::run) would return.
            #[allow(unused_parens, unused_mut, unused_variables, clippy::unused_unit, reason = "there may be one output, or none")]
            pub fn record(self, recorder: &mut $crate::Recorder<'a>) -> $crate::Result<($($crate::__parameter!(slot $output)),*)> {
                let mut outputs = self.record_all(recorder)?.into_iter();
                $(let $output = outputs.next().expect("every required output is inferred");)*
                Ok(($($output),*))
            }

            /// As [`record`](Self::record), with the optional outputs that were asked for.
            pub fn record_all(self, recorder: &mut $crate::Recorder<'a>) -> $crate::Result<Vec<$crate::Slot>> {
                recorder.record_values(&$DEFINITION, &self.into_values(), None)
            }

            /// Adds the call to a program, with these slots as its outputs.
            pub fn record_into<const N: usize>(
                self,
                recorder: &mut $crate::Recorder<'a>,
                outputs: [$crate::Slot; N],
            ) -> $crate::Result<()> {
                recorder.record_values(&$DEFINITION, &self.into_values(), Some(&outputs)).map(drop)
            }
        }

        impl<'a> $crate::Call<'a> for $Args<$crate::View<'a>> {
            fn definition(&self) -> &'static $crate::Definition {
                &$DEFINITION
            }

            unsafe fn with_values<R>(self, with: impl FnOnce(&[$crate::Value<$crate::View<'a>>]) -> R) -> R {
                with(&self.into_values())
            }
        }

        #[doc = concat!("The definition of [`", stringify!($name), "()`].")]
        pub static $DEFINITION: $crate::Definition = $crate::Definition {
            name: stringify!($name),
            family: env!("CARGO_PKG_NAME"),
            doc: concat!($($doc, "\n"),+),
            formula: $formula,
            params: &[
                $($crate::Param::new(
                    stringify!($required),
                    concat!($($rdoc),+),
                    $crate::__parameter!(kind $rkind $rdetail),
                    None,
                ),)+
                $($crate::Param::new(
                    stringify!($optional),
                    concat!($($odoc),+),
                    $crate::__parameter!(kind $okind $odetail),
                    Some(|| {
                        let default: $crate::__parameter!(optional $crate::Layout, $okind $odetail $($default)?) =
                            $crate::__parameter!(default $($default)?);
                        $crate::Field::into_value(default)
                    }),
                ),)*
            ],
            outputs: &[
                $($outspec.named(stringify!($output), concat!($($outdoc),+), None),)*
                $($($extraspec.named(stringify!($extra), concat!($($extradoc),+), Some(stringify!($flag))),)+)?
            ],
            needs: &$crate::__parameter!(or [] $(, $needs)?),
            experimental: $crate::__parameter!(or false $(, $experimental)?),
            entry_point: None,
            steps: $crate::Steps::new(
                |args| $infer(&$Args::from_values(args)).map(Vec::from),
                |args, outputs, hardware| Ok(Box::new($tiling(&$Args::from_values(args), outputs, hardware)?)),
                |args, outputs, tiling, context, workspace| {
                    let tiling = tiling.downcast_ref().expect("a plan holds its own operator's tiling");
                    $cpu(&$Args::from_values(args), outputs, tiling, context, workspace)
                },
                |args| Ok(Vec::from($reference(&$Args::from_values(args)))),
                |draw| $samples(draw).into_iter().map(|case| Vec::from(case.into_values())).collect(),
            )
            $(.with_cuda(
                |args, outputs, gpu| Ok(Box::new($cuda_tiling(&$Args::from_values(args), outputs, gpu)?)),
                |args, outputs, tiling, launcher| {
                    let tiling = tiling.downcast_ref().expect("a plan holds its own operator's tiling");
                    $cuda(&$Args::from_values(args), outputs, tiling, launcher)
                },
            ))?
            $(.with_ascend(
                |args, outputs, schedule| Ok(Box::new($npu_tiling(&$Args::from_values(args), outputs, schedule)?)),
                $crate::__parameter!(or None $(, Some(|args, outputs, tiling, launcher| {
                    let tiling = tiling.downcast_ref().expect("a plan holds its own operator's tiling");
                    $npu(&$Args::from_values(args), outputs, tiling, launcher)
                }))?),
            ))?,
        };
    };
}

/// The parts of [`operator!`] that depend on a parameter's kind.
#[doc(hidden)]
#[macro_export]
macro_rules! __parameter {
    (kind tensor($accepts:expr)) => { $crate::Kind::Tensor($accepts) };
    (kind updated($accepts:expr)) => { $crate::Kind::Updated($accepts) };
    (kind tensors($accepts:expr)) => { $crate::Kind::Tensors($accepts) };
    (kind value($type:ty)) => { <$type as $crate::Attribute>::KIND };
    (kind handle($name:expr)) => { $crate::Kind::Handle($name) };

    (type $T:ty, tensor $detail:tt) => { $T };
    (type $T:ty, updated $detail:tt) => { $T };
    (type $T:ty, tensors $detail:tt) => { ::std::sync::Arc<[$T]> };
    (type $T:ty, value($type:ty)) => { $type };
    (type $T:ty, handle $detail:tt) => { $crate::Handle };

    (optional $T:ty, $kind:ident $detail:tt) => { Option<$crate::__parameter!(type $T, $kind $detail)> };
    (optional $T:ty, $kind:ident $detail:tt $default:expr) => { $crate::__parameter!(type $T, $kind $detail) };
    (default) => { None };
    (default $default:expr) => { $default };

    (argument $a:lifetime, updated $detail:tt) => { impl Into<$crate::ViewMut<$a>> };
    (argument $a:lifetime, value($type:ty)) => { $type };
    (argument $a:lifetime, $kind:ident $detail:tt) => { impl Into<$crate::__parameter!(type $crate::View<$a>, $kind $detail)> };
    (convert updated, $value:ident) => {{
        let view: $crate::ViewMut = $value.into();
        // SAFETY: the view goes into private fields of a call that cannot be copied and runs once.
        unsafe { view.into_updated() }
    }};
    (convert value, $value:ident) => { $value };
    (convert $kind:ident, $value:ident) => { $value.into() };

    (setter $T:ty, value($type:ty)) => { impl Into<Option<$type>> };
    (setter $T:ty, value($type:ty) $default:expr) => { $type };
    (setter $T:ty, updated $detail:tt) => { impl Into<<$T as $crate::Operand>::Updated> };
    (setter $T:ty, $kind:ident $detail:tt) => { impl Into<$crate::__parameter!(type $T, $kind $detail)> };
    (set value, $value:ident) => { $value.into() };
    (set updated, $value:ident) => {{
        let tensor = $value.into();
        // SAFETY: as in `convert`.
        Some(unsafe { $crate::Operand::from_updated(tensor) })
    }};
    (set $kind:ident, $value:ident) => { Some($value.into()) };

    (output $name:ident) => { $crate::Tensor };
    (slot $name:ident) => { $crate::Slot };
    (or $fallback:expr) => { $fallback };
    (or $fallback:expr, $given:expr) => { $given };
}

/// Declares an enum that operators take as `value(Enum)`, and other languages pass by name.
#[macro_export]
macro_rules! choice {
    (
        $(#[$meta:meta])*
        pub enum $Enum:ident { $($(#[$variant_meta:meta])* $Variant:ident = $name:literal,)+ }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $Enum {
            $($(#[$variant_meta])* $Variant,)+
        }

        impl $Enum {
            /// Every choice.
            pub const ALL: &[Self] = &[$(Self::$Variant),+];

            /// Its name in other languages.
            pub fn name(self) -> &'static str {
                [$($name),+][self as usize]
            }
        }

        impl ::std::str::FromStr for $Enum {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                $crate::Kind::find_choice(stringify!($Enum), &[$($name),+], text).map(|index| Self::ALL[index])
            }
        }

        impl $crate::Attribute for $Enum {
            const KIND: $crate::Kind = $crate::Kind::Choice(&[$($name),+]);
        }

        impl<T: $crate::Operand> $crate::Field<T> for $Enum {
            fn into_value(self) -> $crate::Value<T> {
                $crate::Value::Choice(self.name())
            }

            fn from_value(value: &$crate::Value<T>) -> Option<Self> {
                match value {
                    $($crate::Value::Choice($name) => Some(Self::$Variant),)+
                    _ => None,
                }
            }
        }
    };
}
