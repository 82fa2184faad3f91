//! What all forms of attention have in common. Each operator is lowered to a [`Spec`].

use opwright_core::{Accepts, DType, Error, ErrorKind, Layout, Result, ensure, expect};

use crate::variants::Ragged;

pub(super) const F32: Accepts = Accepts::dtypes(&[DType::F32]);

/// One call of attention.
#[derive(Clone, Copy)]
pub(crate) struct Spec<T> {
    pub(crate) q: T,
    pub(crate) k: T,
    pub(crate) v: T,
    pub(crate) batch: Batch<T>,
    pub(crate) options: Options<T>,
    /// Its sigmoid multiplies the output.
    pub(crate) gate: Option<T>,
}

/// Where each sequence's queries and keys are.
#[derive(Clone, Copy)]
pub(crate) enum Batch<T> {
    /// Along the first axis, all equally long.
    Dense { mask: Option<T> },
    /// End to end.
    Packed { q_ends: T, kv_ends: T },
    /// Queries end to end, and keys in pages.
    Paged(Paged<T>),
    /// Wherever a table says. No native operator has it, and only the CPU runs it.
    Ragged(Ragged<T>),
}

#[derive(Clone, Copy)]
pub(crate) struct Paged<T> {
    pub(crate) table: T,
    pub(crate) lengths: T,
    pub(crate) q_ends: Option<T>,
    /// The factors of the keys and of the values, if those are codes.
    pub(crate) scales: Option<[T; 2]>,
    /// The keys that each token may see, if attention is sparse.
    pub(crate) indices: Option<T>,
}

#[derive(Clone, Copy)]
pub(crate) struct Options<T> {
    pub(crate) causal: bool,
    pub(crate) causal_offset: Option<i64>,
    pub(crate) scale: Option<f64>,
    pub(crate) window: Option<usize>,
    pub(crate) softcap: Option<f64>,
    pub(crate) sinks: Option<T>,
    pub(crate) relative_bias: Option<T>,
    pub(crate) alibi_slopes: Option<T>,
    pub(crate) dropout: Option<Dropout<T>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Dropout<T> {
    pub(crate) probability: f64,
    /// A call that has been checked has one.
    pub(crate) seed: Option<T>,
}

impl<T> Dropout<T> {
    /// None for a probability of zero.
    pub(crate) fn new(probability: f64, seed: Option<T>) -> Option<Self> {
        (probability != 0.0).then_some(Self { probability, seed })
    }
}

impl<T> Options<T> {
    /// These two, and no other.
    pub(crate) fn plain(causal: bool, scale: Option<f64>) -> Self {
        Self {
            causal,
            causal_offset: None,
            scale,
            window: None,
            softcap: None,
            sinks: None,
            relative_bias: None,
            alibi_slopes: None,
            dropout: None,
        }
    }

    /// Whether something is added to a score for the distance from its query to its key.
    pub(crate) fn has_position_bias(&self) -> bool {
        self.relative_bias.is_some() || self.alibi_slopes.is_some()
    }
}

/// What a backward pass is given beside the arguments of the forward one.
#[derive(Clone, Copy)]
pub(crate) struct Upstream<T> {
    pub(crate) grad: T,
    pub(crate) out: T,
    pub(crate) lse: T,
    pub(crate) grad_lse: Option<T>,
}

/// The arguments of an operator that is a form of attention.
pub(crate) trait Lower<T> {
    fn spec(&self) -> Spec<T>;

    /// Whether the last, optional output is wanted.
    fn returns_all(&self) -> bool;
}

/// The arguments of a backward pass.
pub(crate) trait LowerBackward<T>: Lower<T> {
    fn upstream(&self) -> Upstream<T>;
}

/// [`operator!`](opwright_core::operator), with the [`Options`] among two lists of its own. `with_dropout` adds that after them.
macro_rules! attention_operator {
    ($Args:ident { $($head:tt)* } optional $first:tt and_options $last:tt with_dropout $($rest:tt)*) => {
        attention_operator! {
            @define $Args { $($head)* } $first $last
            {
                /// The probability that a weight of the softmax is zeroed, rounded to a multiple of 2^-16. The others
                /// are divided by the share that is kept. Only the CPU takes any but 0.
                dropout: value(f64) = 0.0,
                /// `[1]`, with `dropout`. It chooses the weights, by each query's place in q and each key's in its sequence.
                seed: tensor(opwright_core::INDEX),
            }
            |args| $crate::host::spec::Dropout::new(args.dropout, args.seed), $($rest)*
        }
    };
    ($Args:ident { $($head:tt)* } optional $first:tt and_options $last:tt $($rest:tt)*) => {
        attention_operator! { @define $Args { $($head)* } $first $last {} |_args| None, $($rest)* }
    };
    (
        @define $Args:ident { $($head:tt)* } { $($first:tt)* } { $($last:tt)* } { $($extra:tt)* }
        |$args:ident| $dropout:expr, $($rest:tt)*
    ) => {
        opwright_core::operator! {
            $($head)*
            optional {
                $($first)*
                /// Whether query `i` sees only the keys `j <= i + causal_offset`, counted within its sequence.
                causal: value(bool) = false,
                /// By default `Lk - Lq`, which lines the last query up with the last key. PyTorch's
                /// `is_causal` is an offset of 0. It needs `causal`, `relative_bias` or `alibi_slopes`.
                causal_offset: value(i64),
                /// The factor of the scores, by default `1 / sqrt(D)`.
                scale: value(f64),
                /// Keeps only this many of the last keys that `causal` allows. It needs `causal`.
                window: value(usize),
                /// A positive bound on the scaled scores. Without it they are not capped.
                softcap: value(f64),
                /// `[heads]`, of q's dtype or f32: a score for each head that takes part in the softmax, and
                /// has no value.
                sinks: tensor(opwright_core::FLOAT),
                $($last)*
                /// `[heads, 2R + 1]`, of q's dtype or f32. Adds `relative_bias[h, clamp(d, -R, R) + R]` to each score,
                /// where `d = j - (i + causal_offset)`, as in T5. An entry of -inf hides its keys. Only the CPU takes it.
                relative_bias: tensor(opwright_core::FLOAT),
                /// `[heads]`, of q's dtype or f32. Adds `-alibi_slopes[h] * abs(d)` to each score. Only the CPU takes it.
                alibi_slopes: tensor(opwright_core::FLOAT),
                $($extra)*
            }
            $($rest)*
        }

        impl<T> $Args<T> {
            fn options(&self) -> $crate::host::spec::Options<T>
            where
                T: Copy,
            {
                let $args = self;
                $crate::host::spec::Options {
                    causal: self.causal,
                    causal_offset: self.causal_offset,
                    scale: self.scale,
                    window: self.window,
                    softcap: self.softcap,
                    sinks: self.sinks,
                    relative_bias: self.relative_bias,
                    alibi_slopes: self.alibi_slopes,
                    dropout: $dropout,
                }
            }
        }
    };
}
pub(super) use attention_operator;

impl<T: Copy> Spec<T> {
    pub(crate) fn mask(&self) -> Option<T> {
        if let Batch::Dense { mask } = self.batch { mask } else { None }
    }

    pub(crate) fn indices(&self) -> Option<&T> {
        if let Batch::Paged(paged) = &self.batch { paged.indices.as_ref() } else { None }
    }

    /// Whether a tensor adds to the scores or hides some.
    pub(crate) fn is_masked(&self) -> bool {
        self.mask().is_some()
            || self.options.has_position_bias()
            || self.indices().is_some()
            || self.ragged().is_some_and(|ragged| ragged.added.is_some() || ragged.hidden.is_some())
    }

    pub(crate) fn ragged(&self) -> Option<&Ragged<T>> {
        if let Batch::Ragged(ragged) = &self.batch { Some(ragged) } else { None }
    }
}

impl Spec<Layout> {
    /// Checks the call, and returns the layouts of the output and, with `lse`, of the log-sum-exp.
    pub(super) fn infer(&self, lse: bool) -> Result<Vec<Layout>> {
        let Self { q, k, v, batch, options, gate } = self;
        let (k_name, v_name) =
            if matches!(batch, Batch::Paged(_)) { ("k_cache", "v_cache") } else { ("k", "v") };
        let (heads, kv_heads) = match batch {
            Batch::Dense { mask } => {
                let [batch, heads, queries, _] = expect::axes("q", q, ["B", "heads", "Lq", "D"])?;
                let [_, kv_heads, keys, _] = expect::axes("k", k, ["B", "kv_heads", "Lk", "D"])?;
                expect::shape("k", k, &[batch, kv_heads, keys, q.width()])?;
                if let Some(mask) = mask {
                    if mask.dtype() != DType::Bool {
                        expect::dtype_or_f32("mask", mask, q.dtype())?;
                    }
                    expect::broadcasts("mask", mask, &[batch, heads, queries, keys])?;
                }
                (heads, kv_heads)
            }
            Batch::Packed { q_ends, kv_ends } => {
                expect::shape("kv_ends", kv_ends, &expect::axes("q_ends", q_ends, ["B"])?)?;
                (
                    expect::axes("q", q, ["T", "heads", "D"])?[1],
                    expect::axes("k", k, ["Tk", "kv_heads", "D"])?[1],
                )
            }
            Batch::Paged(paged) => {
                let [_, heads, _] = expect::axes("q", q, ["T", "heads", "D"])?;
                let [_, page_size, kv_heads, _] =
                    expect::axes(k_name, k, ["pages", "page_size", "kv_heads", "D"])?;
                paged.check(q, page_size)?;
                (heads, kv_heads)
            }
            Batch::Ragged(_) => unreachable!("no definition has it"),
        };
        if matches!(batch, Batch::Paged(_)) {
            // `check_cache_scales` has seen that both caches have one dtype.
            check_cache_dtype(k_name, k, q)?;
        } else {
            expect::dtype(k_name, k, q.dtype())?;
            expect::dtype(v_name, v, q.dtype())?;
        }
        expect::shape(k_name, k, k.with_width(q.width())?.shape())?;
        expect::shape(v_name, v, k.with_width(v.width())?.shape())?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            Shape,
            k_name,
            format!("a number of heads that divides q's {heads}"),
            k
        );
        options.check(q.dtype(), heads)?;

        let mut outputs = vec![q.with_width(v.width())?];
        if let Some(gate) = gate {
            expect::parameter("gate", gate, q.dtype(), outputs[0].shape())?;
        }
        if lse {
            outputs.push(Layout::new(DType::F32, &q.shape()[..q.rank() - 1])?);
        }
        Ok(outputs)
    }

    /// Checks a backward call, and returns the layouts of the gradients.
    pub(super) fn infer_backward(
        &self,
        upstream: &Upstream<Layout>,
        sinks_grad: bool,
    ) -> Result<Vec<Layout>> {
        let (Upstream { grad, out, lse, grad_lse }, forward) = (*upstream, self.infer(true)?);
        let given = [
            ("grad", Some(grad), 0),
            ("result", Some(out), 0),
            ("lse", Some(lse), 1),
            ("grad_lse", grad_lse, 1),
        ];
        for (name, tensor, output) in given {
            if let Some(tensor) = tensor {
                ensure!(tensor.dtype() == forward[output].dtype(), Type, name, forward[output], tensor);
                expect::shape(name, &tensor, forward[output].shape())?;
            }
        }
        let sinks = self.options.sinks.filter(|_| sinks_grad);
        let sinks = sinks.map(|sinks| Layout::new(DType::F32, sinks.shape())).transpose()?;
        ensure!(
            sinks.is_some() == sinks_grad,
            Value,
            "return_grad_sinks",
            "sinks to be given with it",
            "no sinks"
        );
        Ok([self.q, self.k, self.v].iter().chain(&sinks).map(Layout::dense).collect())
    }
}

impl Paged<Layout> {
    /// Checks what finds the sequences, for a `q` of three axes and pages of so many keys.
    pub(super) fn check(&self, q: &Layout, page_size: usize) -> Result<()> {
        let Self { table, lengths, q_ends, indices, .. } = self;
        let tokens = q.shape()[0];
        let [sequences, pages] = expect::axes("block_table", table, ["B", "most_pages"])?;
        let is_countable = pages.checked_mul(page_size).is_some_and(|keys| keys < 1 << 62);
        ensure!(is_countable, Shape, "block_table", "fewer than 2^62 keys in a row", table);
        expect::shape("lengths", lengths, &[sequences])?;
        q_ends.iter().try_for_each(|q_ends| expect::shape("q_ends", q_ends, &[sequences]))?;
        let expected = || format!("a query for each of {sequences} sequences, or q_ends");
        ensure!(q_ends.is_some() || tokens == sequences, Shape, "q", expected(), q);
        indices.iter().try_for_each(|indices| expect::shape("indices", indices, &[tokens, indices.width()]))
    }
}

impl Options<Layout> {
    pub(super) fn check(&self, dtype: DType, heads: usize) -> Result<()> {
        for (name, tensor) in [("sinks", &self.sinks), ("alibi_slopes", &self.alibi_slopes)] {
            tensor.iter().try_for_each(|tensor| expect::parameter(name, tensor, dtype, &[heads]))?;
        }
        if let Some(table) = &self.relative_bias {
            expect::dtype_or_f32("relative_bias", table, dtype)?;
            let fits = matches!(*table.shape(), [rows, width] if rows == heads && width % 2 == 1);
            ensure!(fits, Shape, "relative_bias", format!("the shape [{heads}, 2R + 1]"), table);
        }
        let has_idle_offset = self.causal_offset.is_some() && !self.has_position_bias();
        for (name, given) in [("causal_offset", has_idle_offset), ("window", self.window.is_some())] {
            ensure!(self.causal || !given, Value, name, "causal to be set with it", "causal = false");
        }
        ensure!(self.window != Some(0), Value, "window", "1 or more", 0);
        self.scale.map_or(Ok(()), |scale| expect::finite("scale", scale))?;
        if let Some(Dropout { probability, seed }) = &self.dropout {
            ensure!(
                (0.0..=1.0).contains(probability),
                Value,
                "dropout",
                "a probability, from 0 to 1",
                probability
            );
            let Some(seed) = seed else {
                return Err(Error::new(ErrorKind::Missing, "seed", "one for the dropout", "none"));
            };
            expect::shape("seed", seed, &[1])?;
        }
        self.softcap.map_or(Ok(()), expect::softcap)
    }
}

/// Checks that a cache of floats has q's dtype, unless that is f32.
pub(super) fn check_cache_dtype(name: &str, cache: &Layout, q: &Layout) -> Result<()> {
    if cache.dtype() == DType::I8 || q.dtype() == DType::F32 {
        return Ok(());
    }
    expect::dtype(name, cache, q.dtype())
}

/// Checks that both caches have one dtype, and the scales that it needs.
pub(super) fn check_cache_scales(caches: [&Layout; 2], scales: [Option<Layout>; 2]) -> Result<()> {
    ensure!(
        caches[1].dtype() == caches[0].dtype(),
        Type,
        "v_cache",
        format!("{}, like k_cache", caches[0].dtype()),
        caches[1]
    );
    expect::axes("k_cache", caches[0], ["pages", "page_size", "kv_heads", "D"])?;
    let mut named = ["k_scales", "v_scales"].into_iter().zip(scales);
    named.try_for_each(|(name, scales)| check_scales(name, scales, caches[0]))
}

/// Checks that a cache has a scale for each row exactly if it holds `i8` codes.
pub(super) fn check_scales(name: &str, scales: Option<Layout>, cache: &Layout) -> Result<()> {
    let quantised = cache.dtype() == DType::I8;
    let Some(scales) = scales else {
        ensure!(!quantised, Missing, name, "the scales of an i8 cache", "none");
        return Ok(());
    };
    ensure!(quantised, Value, name, format!("none for a cache of {}", cache.dtype()), scales);
    expect::shape(name, &scales, &cache.shape()[..cache.rank() - 1])
}
