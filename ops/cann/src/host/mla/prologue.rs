//! The lowering onto the kernel of `mla_prologue`.

use attention::variants::prologue::{
    CachePart, Compression, Norm, Projection, Prologue, PrologueShape, PrologueTiling, Queries, Results,
};
use gmm::variants::{Weight, WeightShape};
use opwright_core::DType::{F32, I8};
use opwright_core::{DType, Hardware, Isa, Layout, MAX_RANK, Result, ensure, expect};

use super::MlaProlog;
use super::caches::Cache;
use crate::host::matmul::layer::Layer;
use crate::host::{absent, needed, present, selector, typed};
use crate::lowering::{Operand, Steps};

/// One of the three NZ weights.
struct Matrix<'a> {
    layer: Layer<'a>,
    /// One row, if it is of i8.
    scales: Option<Operand<'a>>,
    /// That of the rows which it multiplies.
    dtype: DType,
}

impl<'a> Matrix<'a> {
    fn new(
        (name, mut weight): (&'static str, Operand<'a>),
        scales: (&str, Option<Operand<'a>>),
        (dtype, inner): (DType, usize),
        steps: &mut Steps<'a>,
    ) -> Result<Self> {
        if let (true, &[across, down, rows, columns]) = (dtype.is_float(), weight.shape()) {
            weight = steps.reshaped(weight, &[across, down * rows, columns])?.reshape(weight.shape())?;
        }
        let layer = Layer::bare(name, weight, dtype, inner)?;
        Ok(Self { layer, scales: numbers(scales, dtype == I8, layer.columns, steps)?, dtype })
    }

    fn shape(&self, hardware: &Hardware) -> Result<WeightShape> {
        self.layer.shape(self.dtype, hardware.isa)
    }

    fn open(&self, isa: Isa) -> Result<Projection<'_>> {
        Ok(Projection {
            weight: self.layer.open(self.dtype, isa)?,
            scales: self.scales.map(|scales| *scales.view()),
        })
    }
}

/// A row of `count` scales, which is there exactly if something is `quantised`.
fn numbers<'a>(
    (name, scales): (&str, Option<Operand<'a>>),
    quantised: bool,
    count: usize,
    steps: &mut Steps<'a>,
) -> Result<Option<Operand<'a>>> {
    if !quantised {
        return absent(name, &scales, " unless what it scales is i8").map(|()| None);
    }
    let scales = scales.map(|scales| steps.reshaped(scales, &[scales.len()])).transpose()?;
    needed(name, scales, (F32, &[count]), "for a tensor of i8", steps).map(Some)
}

impl<'a> MlaProlog<'a> {
    /// A layout with the tokens' axes, and then these.
    pub(super) fn per_token(&self, tail: &[usize]) -> Result<Layout> {
        let leading = self.x.rank() - 1;
        let mut shape = [0; MAX_RANK];
        shape[..leading].copy_from_slice(&self.x.shape()[..leading]);
        shape[leading..leading + tail.len()].copy_from_slice(tail);
        Layout::new(I8, &shape[..leading + tail.len()]).map_err(|error| error.of_argument("x"))
    }

    /// Checks a tensor that has `tail` after the tokens' axes, and gives it one axis for those.
    fn flattened(
        &self,
        name: &str,
        tensor: Operand<'a>,
        dtype: DType,
        tail: &[usize],
        steps: &mut Steps<'a>,
    ) -> Result<Operand<'a>> {
        typed(name, &tensor, &[dtype], self.per_token(tail)?.shape())?;
        let mut shape = [self.x.rows(); 3];
        shape[1..=tail.len()].copy_from_slice(tail);
        steps.reshaped(tensor, &shape[..=tail.len()])
    }

    fn check_modes(&self) -> Result<()> {
        let count = |tensors: [Operand; 2]| tensors.iter().filter(|tensor| tensor.dtype() == I8).count();
        let weights = count([self.x, self.q_up]);
        let caches = count([self.kv_cache, self.kr_cache]);
        ensure!(weights != 1 || self.q_up.dtype() == I8, Type, "q_up", "i8, like the tokens", self.q_up);
        ensure!(
            caches != 1 || self.kv_cache.dtype() == I8,
            Type,
            "kv_cache",
            "i8, like krCacheRef",
            self.kv_cache
        );
        let quantises = self.query.dtype() == I8;
        ensure!(!quantises || caches == 1, Type, "query", "floats, unless only kvCacheRef is i8", self.query);
        let weight_mode =
            self.weight_mode.map(|mode| if (mode, weights, caches) == (2, 1, 2) { 1 } else { mode });
        let modes = [
            ("weight_mode", weight_mode, weights),
            ("kv_mode", self.kv_mode, caches),
            ("query_mode", self.query_mode, quantises.into()),
        ];
        for (name, given, implied) in modes {
            let given = selector(name, given.unwrap_or(implied), 2)?;
            ensure!(given == implied, Value, name, format!("{implied}, as the dtypes say"), given);
        }
        for (name, eps) in [("q_eps", self.q_eps), ("kv_eps", self.kv_eps)] {
            ensure!(eps >= 0.0, Value, name, "0 or more", eps);
            expect::finite(name, eps)?;
        }
        expect::finite("q_scale", self.q_scale)?;
        expect::finite("kv_scale", self.kv_scale)
    }

    /// Rounds each head of the f32 queries to i8. Its rotary part is scaled to match its product with the cache.
    fn quantise_queries(&self, [plain, rotary]: [Operand; 2], steps: &mut Steps<'a>) -> Result<()> {
        let heads = plain.shape()[1];
        let scales = self.query_scales.map(|scales| {
            ensure!(
                scales.rank() > 1 && scales.width() == 1 && scales.len() == plain.rows(),
                Shape,
                "query_scales",
                format!("the shape [T, {heads}, 1]"),
                scales
            );
            Ok(scales)
        });
        let scales = match scales.transpose()? {
            None if plain.rows() == 0 => return Ok(()),
            scales => present("query_scales", scales, "for queries of i8")?,
        };
        steps.rows(
            "quantise the queries",
            [self.query, self.query_rope, scales],
            &|row, [codes, rope, scales]| {
                let scale = codes.quantise(plain.row(row));
                let factor = self
                    .kv_factors
                    .filter(|factors| !factors.is_empty())
                    .map_or(1.0, |factors| factors.float(0));
                scales.set(0, scale);
                rope.compute([rotary.row(row)], |[value]| value * factor / scale);
            },
        )
    }
}

pub(super) fn mla_prolog<'a>(args: &MlaProlog<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &MlaProlog { x, q_norm, kv_norm, .. } = args;
    ensure!(matches!(x.rank(), 2 | 3), Shape, "x", "the shape [T, He] or [B, S, He]", x);
    args.check_modes()?;
    let float = q_norm.dtype();
    let or_codes = |tensor: Operand| if tensor.dtype() == I8 { I8 } else { float };
    let tokens = x.rows();
    let [heads, plain, latent] = expect::axes("key_weight", &args.key_weight, ["N", "D", "Hkv"])?;
    let rotary = args.sin.width();
    ensure!(heads > 0, Shape, "key_weight", "at least one head", args.key_weight);
    ensure!(rotary.is_multiple_of(2), Shape, "sin", "an even Dr", args.sin);
    typed("key_weight", &args.key_weight, &[float], args.key_weight.shape())?;
    typed("kv_norm", &kv_norm, &[float], &[latent])?;
    let key_weight = args.key_weight.transpose(1, 2)?;
    let sin = args.flattened("sin", args.sin, float, &[rotary], steps)?;
    let cos = args.flattened("cos", args.cos, float, &[rotary], steps)?;
    let x = args.flattened("x", x, or_codes(x), &[x.width()], steps)?;
    let x_scales = numbers(("x_scales", args.x_scales), x.dtype() == I8, tokens, steps)?;
    let x_scales = x_scales.map(|scales| scales.with_axis(1)).transpose()?;

    let from_x = (x.dtype(), x.width());
    let q_down = Matrix::new(("q_down", args.q_down), ("q_down_scales", args.q_down_scales), from_x, steps)?;
    let kv_down =
        Matrix::new(("kv_down", args.kv_down), ("kv_down_scales", args.kv_down_scales), from_x, steps)?;
    let compressed_size = q_down.layer.columns;
    let q_up = Matrix::new(
        ("q_up", args.q_up),
        ("q_up_scales", args.q_up_scales),
        (or_codes(args.q_up), compressed_size),
        steps,
    )?;
    expect::shape("q_norm", &q_norm, &[compressed_size])?;
    for (name, matrix, columns) in
        [("q_up", &q_up, heads.saturating_mul(plain + rotary)), ("kv_down", &kv_down, latent + rotary)]
    {
        ensure!(
            matrix.layer.columns == columns,
            Shape,
            name,
            format!("{columns} columns"),
            matrix.layer.columns
        );
    }
    let smooths = q_up.dtype == I8 && args.smoothing.is_some();
    let smoothing = numbers(("smoothing", args.smoothing), smooths, compressed_size, steps)?;

    let caches = [
        Cache::new("kv_cache", args.kv_cache, latent, args, steps)?,
        Cache::new("kr_cache", args.kr_cache, rotary, args, steps)?,
    ];
    let cache_factors = args.cache_factors(steps)?;
    let slots = args.slots(&caches[0].pages, steps)?;

    let quantises = args.query.dtype() == I8;
    let mut queries = [
        args.flattened("query", args.query, or_codes(args.query), &[heads, latent], steps)?,
        args.flattened("query_rope", args.query_rope, float, &[heads, rotary], steps)?,
    ];
    if quantises {
        queries = [steps.scratch(F32, queries[0].shape())?, steps.scratch(F32, queries[1].shape())?];
    }
    let compressed = args
        .compressed
        .map(|out| args.flattened("compressed", out, q_up.dtype, &[compressed_size], steps))
        .transpose()?;
    let wants_scales = compressed.is_some() && q_up.dtype == I8;
    let given_scales = args.compressed_scales.filter(|_| wants_scales);
    let compressed_scales = numbers(("compressed_scales", given_scales), wants_scales, tokens, steps)?;

    let nothing = steps.scratch(F32, &[0])?;
    let outputs = [
        queries[0],
        queries[1],
        caches[0].pages,
        caches[1].pages,
        compressed.unwrap_or(nothing),
        compressed_scales.unwrap_or(nothing).with_axis(1)?,
    ];
    let tile = |hardware: &Hardware| {
        let shape = PrologueShape {
            x: *x,
            compressed: q_up.dtype,
            heads,
            rotary,
            q_down: Some(q_down.shape(hardware)?),
            q_up: q_up.shape(hardware)?,
            kv_down: kv_down.shape(hardware)?,
            key: Some(WeightShape::new("key_weight", &key_weight)?),
        };
        PrologueTiling::new(&shape, hardware)
    };
    steps.kernel(
        outputs,
        tile,
        |tiling, [plain, rotary, kv_pages, kr_pages, codes, scales], context, workspace| {
            let isa = context.token().isa();
            let view = |tensor: Operand<'a>| *tensor.view();
            let norm = |weight, eps: f64, factor: f64| Norm {
                weight: view(weight),
                eps: eps as f32,
                factor: factor as f32,
            };
            let prologue = Prologue {
                x: view(x),
                x_scales: x_scales.map(view),
                compression: Some(Compression {
                    q_down: q_down.open(isa)?,
                    norm: norm(q_norm, args.q_eps, args.q_scale),
                    smoothing: smoothing.map(view),
                }),
                q_up: q_up.open(isa)?,
                key_weight: Some(Weight::new("key_weight", view(key_weight))?),
                kv_down: kv_down.open(isa)?,
                kv_norm: norm(kv_norm, args.kv_eps, args.kv_scale),
                cos: view(cos),
                sin: view(sin),
                interleaved: true,
                slots: view(slots),
                cache_factors: cache_factors.map(view),
            };
            let results = Results {
                queries: Queries::Apart { plain: plain.reborrow(), rotary: rotary.reborrow() },
                compressed: compressed.map(|_| codes.reborrow()),
                compressed_scales: compressed_scales.map(|_| scales.reborrow()),
            };
            let caches =
                [kv_pages.reborrow(), kr_pages.reborrow()].map(|pages| CachePart { pages, scales: None });
            prologue.run(results, caches, tiling, context, workspace)
        },
    )?;

    caches.iter().try_for_each(|cache| cache.write_back(steps))?;
    for (written, given) in
        [compressed.zip(args.compressed), compressed_scales.zip(given_scales)].into_iter().flatten()
    {
        steps.write_back_reshaped(written, given)?;
    }
    if quantises {
        return args.quantise_queries(queries, steps);
    }
    steps.write_back_reshaped(queries[0], args.query)?;
    steps.write_back_reshaped(queries[1], args.query_rope)
}
