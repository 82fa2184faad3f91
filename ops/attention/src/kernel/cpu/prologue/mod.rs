//! The prologue of latent attention, a block of tokens at a time.
//!
//! Each product leaves its sums in the workspace, and one pass over them does all that comes before the next.

mod rows;

use std::ops::Range;

use add::variants::Quantiser;
use opwright_core::{Arena, Context, DType, Layout, Result, Split, View, ViewMut, with_float};
use opwright_gemm::{InputTiling, Operands, Weight};
use opwright_simd::dispatch;
use posembedding::variants::rotate_to_halves;

use self::rows::{Heads, Target, multiply};
use super::write_cache::{Store, check_slots, store};
use crate::MlaPrologue;
use crate::tiling::prologue::{PrologueTiling, Stage};

/// What `mla_prologue` reads, with the parameters that only CANN has. Rows are dense.
#[allow(missing_docs, reason = "as in `mla_prologue`")]
pub struct Prologue<'a> {
    pub x: View<'a>,
    /// For an x of codes: `[T, 1]` of f32.
    pub x_scales: Option<View<'a>>,
    pub compression: Option<Compression<'a>>,
    pub q_up: Projection<'a>,
    pub key_weight: Option<Weight<'a>>,
    pub kv_down: Projection<'a>,
    pub kv_norm: Norm<'a>,
    pub cos: View<'a>,
    pub sin: View<'a>,
    pub interleaved: bool,
    pub slots: View<'a>,
    /// `[L + R]` of f32, which multiply what goes into the cache.
    pub cache_factors: Option<View<'a>>,
}

/// The low-rank half of the queries' projection.
#[allow(missing_docs, reason = "as in `mla_prologue`")]
pub struct Compression<'a> {
    pub q_down: Projection<'a>,
    pub norm: Norm<'a>,
    /// One row of f32, which multiplies the normalised queries before they are rounded to codes.
    pub smoothing: Option<View<'a>>,
}

/// A weight. If it and its rows are codes, it has one row of f32 `scales`, and its sums are exact.
#[allow(missing_docs, reason = "described above")]
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    pub weight: Weight<'a>,
    pub scales: Option<View<'a>>,
}

/// `rms_norm(x, weight, eps) * factor`.
#[allow(missing_docs, reason = "described above")]
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub weight: View<'a>,
    pub eps: f32,
    pub factor: f32,
}

/// What it writes, apart from the cache.
pub struct Results<'a> {
    /// `[T, heads, Dn or L]` and `[T, heads, R]`, of any floating type. They may be two parts of one tensor.
    pub queries: Queries<'a>,
    /// `[T, C]`, if it is wanted.
    pub compressed: Option<ViewMut<'a>>,
    /// `[T, 1]` of f32, if that is wanted as codes.
    pub compressed_scales: Option<ViewMut<'a>>,
}

/// Where the two parts of each query go.
pub enum Queries<'a> {
    /// Side by side, with the rotary features last.
    Joined(ViewMut<'a>),
    /// Each to a tensor of its own.
    #[allow(missing_docs, reason = "each names its part")]
    Apart { plain: ViewMut<'a>, rotary: ViewMut<'a> },
}

/// A cache for some consecutive features of the latents and rotary keys.
pub struct CachePart<'a> {
    /// `[pages, page_size, chunks, features in a chunk]`, with any strides. One of i8 without scales saturates.
    pub pages: ViewMut<'a>,
    /// As in `write_cache`.
    pub scales: Option<ViewMut<'a>>,
}

pub(crate) fn mla_prologue(
    args: &MlaPrologue<View>,
    outputs: &mut [ViewMut],
    tiling: &PrologueTiling,
    context: &Context,
    workspace: Arena,
) -> Result<()> {
    let projection = |name, view| Weight::new(name, view).map(|weight| Projection { weight, scales: None });
    let norm = |weight, factor: f64| Norm { weight, eps: args.eps as f32, factor: factor as f32 };
    let compression = args.q_down.zip(args.q_norm).map(|(q_down, weight)| {
        let norm = norm(weight, args.q_scale);
        projection("q_down", q_down).map(|q_down| Compression { q_down, norm, smoothing: None })
    });
    let prologue = Prologue {
        x: args.x,
        x_scales: None,
        compression: compression.transpose()?,
        q_up: projection("q_weight", args.q_weight)?,
        key_weight: args.key_weight.map(|view| Weight::new("key_weight", view)).transpose()?,
        kv_down: projection("kv_weight", args.kv_weight)?,
        kv_norm: norm(args.kv_norm, args.kv_scale),
        cos: args.cos,
        sin: args.sin,
        interleaved: args.interleaved,
        slots: args.slots,
        cache_factors: None,
    };

    let &[pages, page_size, width] = args.cache.shape() else { unreachable!("it has been checked") };
    // SAFETY: this is the kernel that was given these arguments, and it takes each once.
    let (cache, scales) = unsafe { (args.cache.updated(), args.scales.map(|scales| scales.updated())) };
    let cache = CachePart {
        pages: cache.reshape(&[pages, page_size, 1, width])?,
        scales: scales.map(|scales| scales.reshape(&[pages, page_size, 1])).transpose()?,
    };
    let [q, compressed @ ..] = outputs else { unreachable!("there is one output or two") };
    let results = Results {
        queries: Queries::Joined(q.reborrow()),
        compressed: compressed.first_mut().map(ViewMut::reborrow),
        compressed_scales: None,
    };
    prologue.run(results, [cache], tiling, context, workspace)
}

/// The buffers of one block of tokens.
struct Block<'a> {
    tokens: Range<usize>,
    tiling: &'a PrologueTiling,
    context: &'a Context<'a>,
    angles: &'a mut [f32],
    sums: &'a mut [u8],
    /// What is left for the products.
    workspace: Arena<'a>,
}

impl Prologue<'_> {
    /// `caches` have the features in order, and equally many slots. Panics on shapes that were not tiled.
    pub fn run<const N: usize>(
        &self,
        mut results: Results,
        caches: [CachePart; N],
        tiling: &PrologueTiling,
        context: &Context,
        mut workspace: Arena,
    ) -> Result<()> {
        check_slots(&self.slots, &caches[0].pages)?;
        let ends = workspace.take(tiling.ends);
        let angles = workspace.take(tiling.angles);
        let sums = workspace.take(tiling.sums);
        let latents = workspace.take(tiling.latents);
        let own_compressed = workspace.take(tiling.compressed);
        let own_scales = workspace.take(tiling.compressed_scales);

        for tokens in super::blocks(0..self.x.rows(), tiling.block) {
            let count = tokens.len();
            let mut block = Block {
                tokens: tokens.clone(),
                tiling,
                context,
                angles,
                sums,
                workspace: workspace.reborrow(),
            };
            self.store_latents(&mut block, latents, &caches)?;

            let x = self.x.slice(0, tokens.clone())?;
            let x_scales = self.x_scales.map(|scales| scales.slice(0, tokens.clone())).transpose()?;
            let Some(compression) = &self.compression else {
                self.project_queries(&mut block, (x, x_scales), ends, &mut results.queries)?;
                continue;
            };
            let layout = Layout::new(tiling.compressed_dtype, &[count, compression.norm.weight.len()])?;
            let mut compressed = match &mut results.compressed {
                Some(wanted) => wanted.reborrow().slice(0, tokens.clone())?,
                None => ViewMut::from_bytes(own_compressed, layout)?,
            };
            let mut scales = match &mut results.compressed_scales {
                Some(wanted) => wanted.reborrow().slice(0, tokens)?,
                None => ViewMut::new(&mut own_scales[..count], &[count, 1])?,
            };
            compression.run(&mut block, (x, x_scales), [&mut compressed, &mut scales])?;
            let scales = (compressed.dtype() == DType::I8).then(|| scales.view());
            self.project_queries(&mut block, (compressed.view(), scales), ends, &mut results.queries)?;
        }
        Ok(())
    }

    /// Also widens the block's angles, which every head will read.
    fn store_latents<const N: usize>(
        &self,
        block: &mut Block,
        latents: &mut [f32],
        caches: &[CachePart; N],
    ) -> Result<()> {
        let Block { tokens, tiling, context, .. } = &*block;
        let (tokens, tiling, context) = (tokens.clone(), *tiling, *context);
        let count = tokens.len();
        let width = self.kv_down.weight.shape().columns;
        let latent = self.kv_norm.weight.len();
        let rotary = width - latent;
        let x = self.x.slice(0, tokens.clone())?;
        let x_scales = self.x_scales.map(|scales| scales.slice(0, tokens.clone())).transpose()?;

        let mut sums =
            self.kv_down.multiply(x, &tiling.kv_down, context, block.sums, block.workspace.reborrow())?;
        let mut angles = ViewMut::new(&mut block.angles[..count * 2 * rotary], &[count, 2 * rotary])?;
        let mut latents = ViewMut::new(&mut latents[..count * width], &[count, width])?;
        let outputs = [&mut sums, &mut angles, &mut latents];
        context.for_rows(first(tiling.passes.latents, count), outputs, |rows, [sums, angles, latents]| {
            dispatch!(context.token(), |simd| for row in rows {
                let sums = self.kv_down.values(simd, sums.row(row), 0, x_scales.as_ref(), row);
                let (angles, to) = (angles.row::<f32>(row), latents.row::<f32>(row));
                let [cos, sin] = [angles.slice(0..rotary), angles.slice(rotary..2 * rotary)];
                with_float!(self.cos.dtype(), W => {
                    cos.convert_from(simd, self.cos.row::<W>(tokens.start + row));
                    sin.convert_from(simd, self.sin.row::<W>(tokens.start + row));
                });
                self.kv_norm.apply(simd, *sums.slice(0..latent), to.slice(0..latent));
                rotate_to_halves(
                    simd,
                    self.interleaved,
                    *sums.slice(latent..width),
                    [*cos, *sin],
                    to.slice(latent..width),
                );
                if let Some(factors) = &self.cache_factors {
                    multiply(simd, to, factors.row(0));
                }
            })
        });

        let mut next = 0;
        let parts = caches.each_ref().map(|CachePart { pages, scales }| {
            let &[_, _, chunks, size] = pages.shape() else { panic!("{} is no cache", **pages) };
            next += chunks * size;
            let rows = latents
                .view()
                .slice(1, next - chunks * size..next)
                .and_then(|rows| rows.reshape(&[count, chunks, size]));
            Store {
                rows: rows.expect("the caches have the latents' features"),
                cache: pages,
                scales: scales.as_ref(),
            }
        });
        // SAFETY: `run` owns the caches.
        unsafe { store(context, &tiling.store, &self.slots.slice(0, tokens)?, &parts) };
        Ok(())
    }

    /// `rows` are the block's, with their scales if they are codes.
    fn project_queries(
        &self,
        block: &mut Block,
        (rows, row_scales): (View, Option<View>),
        ends: &mut [usize],
        queries: &mut Queries,
    ) -> Result<()> {
        let (tiling, context) = (block.tiling, block.context);
        let (count, heads) = (block.tokens.len(), tiling.heads);
        let rotary = self.cos.width();
        let size = self.q_up.weight.shape().columns / heads;
        let sums = self.q_up.multiply(rows, &tiling.q_up, context, block.sums, block.workspace.reborrow())?;
        let mut sums = sums.reshape(&[count, heads, size])?.transpose(0, 1)?;
        let Self { q_up, interleaved, .. } = *self;
        let projected = Heads {
            token: context.token(),
            q_up,
            row_scales,
            angles: block.angles,
            interleaved,
            tokens: count,
            rotary,
        };
        let split = first(tiling.passes.heads, heads * count);
        // Without a place of their own, the plain features go before the rotated ones.
        let mut pass = |mut rotated: ViewMut, plain: Option<ViewMut>| {
            let dtype = rotated.dtype();
            let Some(mut plain) = plain else {
                return context.for_rows(
                    split,
                    [&mut sums.reborrow(), &mut rotated.reborrow()],
                    |rows, [sums, to]| {
                        rows.for_each(|row| {
                            projected.split(row, sums.row(row), Target(&to, dtype), Target(&to, dtype))
                        });
                    },
                );
            };
            let plain_dtype = plain.dtype();
            let outputs = [&mut sums.reborrow(), &mut plain.reborrow(), &mut rotated.reborrow()];
            context.for_rows(split, outputs, |rows, [sums, plain, rotated]| {
                for row in rows {
                    projected.split(row, sums.row(row), Target(&plain, plain_dtype), Target(&rotated, dtype));
                }
            });
        };

        let (mut last, own) = match queries {
            Queries::Joined(both) => (by_head(both, &block.tokens)?, None),
            Queries::Apart { plain, rotary } => {
                (by_head(rotary, &block.tokens)?, Some(by_head(plain, &block.tokens)?))
            }
        };
        let Some((weight, Stage { input, product })) = self.key_weight.zip(tiling.key.as_ref()) else {
            pass(last, own);
            return Ok(());
        };
        let mut workspace = block.workspace.reborrow();
        let input =
            input.fill_block(context, [heads * count, size - rotary], &mut workspace, |input, _| {
                pass(last.reborrow(), Some(input));
            })?;
        ends.iter_mut().enumerate().for_each(|(head, end)| *end = (head + 1) * count);
        let mut out = own.map_or_else(|| last.slice(2, 0..weight.shape().columns), Ok)?;
        product.run(context, &Operands::new(input, weight).ends(ends), &mut out, &mut workspace);
        Ok(())
    }
}

impl Compression<'_> {
    /// Writes the block's compressed queries and, if they are codes, their scales.
    fn run(
        &self,
        block: &mut Block,
        (x, x_scales): (View, Option<View>),
        [out, scales]: [&mut ViewMut; 2],
    ) -> Result<()> {
        let (tiling, context) = (block.tiling, block.context);
        let stage = tiling.q_down.as_ref().expect("it was tiled with this weight");
        let mut sums = self.q_down.multiply(x, stage, context, block.sums, block.workspace.reborrow())?;
        let dtype = out.dtype();
        context.for_rows(
            first(tiling.passes.compressed, x.rows()),
            [&mut sums.reborrow(), &mut out.reborrow(), &mut scales.reborrow()],
            |rows, [sums, out, scales]| {
                dispatch!(context.token(), |simd| for row in rows {
                    let values = self.q_down.values(simd, sums.row(row), 0, x_scales.as_ref(), row);
                    self.norm.apply(simd, *values, values);
                    with_float!(dtype, T => out.row::<T>(row).convert_from(simd, *values), _ => {
                        let quantiser = Quantiser::new(self.smoothing.map(|smoothing| smoothing.row(0)), None, None);
                        scales.row::<f32>(row).set(0, quantiser.round(context.token(), *values, out.row(row)));
                    });
                })
            },
        );
        Ok(())
    }
}

impl Projection<'_> {
    /// Returns the sums as rows of f32. Exact ones are the bits of i32, until [`Projection::values`] has seen them.
    fn multiply<'s>(
        &self,
        rows: View,
        stage: &Stage<InputTiling>,
        context: &Context,
        sums: &'s mut [u8],
        mut workspace: Arena,
    ) -> Result<ViewMut<'s>> {
        let shape = [rows.rows(), self.weight.shape().columns];
        let dtype = if self.scales.is_some() { DType::I32 } else { DType::F32 };
        let mut workspace = workspace.reborrow();
        let input = stage.input.prepare(context, rows, &mut workspace)?;
        let mut out = ViewMut::from_bytes(sums, Layout::new(dtype, &shape)?)?;
        stage.product.run(context, &Operands::new(input, self.weight), &mut out, &mut workspace);
        ViewMut::from_bytes(sums, Layout::new(DType::F32, &shape)?)
    }
}

/// Some tokens of `[T, heads, D]`, as `[heads, tokens, D]`.
fn by_head<'a>(queries: &'a mut ViewMut, tokens: &Range<usize>) -> Result<ViewMut<'a>> {
    queries.reborrow().slice(0, tokens.clone())?.transpose(0, 1)
}

/// The split of a whole block, for one that may have fewer `rows`.
fn first(split: Split, rows: usize) -> Split {
    Split { items: rows, tasks: split.tasks.min(rows), ..split }
}
