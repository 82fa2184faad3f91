//! The prologue of multi-head latent attention. T is the tokens, He their width, N the heads, Hq and Hkv the sizes of
//! the compressed query and of the latent, and D and Dr the plain and the rotary part of a head.

mod caches;
mod prologue;

use opwright_core::DType::{Bf16, F16, I8};
use opwright_core::{Accepts, INDEX, choice};

use super::{ANY, FLOAT32, HALVES, HALVES_OR_I8, or_scalar};
use crate::reference;

const WEIGHT: Accepts = Accepts::dtypes(&[F16, Bf16, I8]).any_strides().coded();
const CACHE: Accepts = HALVES_OR_I8.any_strides();

operators! {
    attention/mla_prolog: Native(&["mla_prologue"], "The second version takes all that it does."),
    attention/mla_prolog_v2: EntryPoints(&[&MLA_PROLOG_V2_WEIGHT_NZ]),
    attention/mla_prolog_v3: EntryPoints(&[&MLA_PROLOG_V3_WEIGHT_NZ]),
}

choice! {
    /// How the caches are stored and indexed.
    #[allow(missing_docs, reason = "the operator describes them")]
    pub enum CacheMode {
        Pages = "PA_BSND",
        TiledPages = "PA_NZ",
        WholePages = "PA_BLK_BSND",
        WholeTiledPages = "PA_BLK_NZ",
        Padded = "BSND",
        Packed = "TND",
    }
}

entry_points! {
    /// Projects, normalises and rotates the queries of multi-head latent attention, and fills its two caches.
    ///
    /// `[T]` may be `[B, S]` throughout. The rotation reads neighbouring pairs and writes halves. cq is rounded to the
    /// floating type unless it is quantised, and qc may be. All else between the products stays in f32.
    ///
    /// | Of i8 | Mode | Then |
    /// |---|---|---|
    /// | `weightUqQr` | weights 1 | `cq * smoothScalesCq` is rounded to i8 with a scale for each token |
    /// | that, `tokenX` and the two other NZ weights | weights 2 | their products are scaled too |
    /// | `kvCache` | cache 1 | it holds `i8(v * quantScaleCkv)` |
    /// | both caches | cache 2 | `krCache` holds `i8(v * quantScaleCkr)` too |
    /// | `queryOut`, with cache mode 1 | query 1 | it has a scale for each token and head, and `queryRopeOut` is multiplied by the first of `quantScaleCkv` over that scale |
    ///
    /// With W for Hkv or Dr, and P tokens in a page:
    ///
    /// | `cacheMode` | A cache is | A token's place |
    /// |---|---|---|
    /// | `PA_BSND` | `[pages, P, 1, W]` | `cacheIndex[t]` is its page times P plus its row. A negative one skips it |
    /// | `PA_NZ` | declared so, but stored as `[pages, W / c, P, c]`, where c elements are 32 bytes | the same |
    /// | `PA_BLK_BSND`, `PA_BLK_NZ` | as those two | `cacheIndex` has a page for every P tokens of each sequence |
    /// | `BSND`, `TND` | `[T, 1, W]` | its own |
    struct MlaProlog, MlaPrologValues;
    formula: "cq = qcQrScale * rms_norm(tokenX @ weightDq, rmsnormGammaCq)\n\
              qc, qr = split(cq @ weightUqQr), for each head\n\
              query[t, n] = qc[t, n] @ weightUk[n]\n\
              queryRope = rope(qr)\n\
              c, kr = split(tokenX @ weightDkvKr)\n\
              kvCache[place(t)] = kcScale * rms_norm(c[t], rmsnormGammaCkv)\n\
              krCache[place(t)] = rope(kr[t])",
    versions {
        ///
        /// In this version the dtypes alone choose the modes, and both factors are 1.
        MLA_PROLOG_V2_WEIGHT_NZ = "aclnnMlaPrologV2WeightNz" in "aclnn_mla_prolog_v2_weight_nz.h",
            Version::taking(
                "x q_down q_up key_weight kv_down q_norm kv_norm sin cos index kv_cache kr_cache \
                 x_scales q_down_scales q_up_scales kv_down_scales kv_factors kr_factors smoothing \
                 q_eps kv_eps cache_mode query query_rope query_scales"
            )
            .requiring("index")
            .renaming(&[("index", "cacheIndex")]);
        MLA_PROLOG_V3_WEIGHT_NZ = "aclnnMlaPrologV3WeightNz" in "aclnn_mla_prolog_v3_weight_nz.h",
            Version::ALL.requiring("weight_mode kv_mode query_mode");
    }
    parameters {
        /// `[T, He]`.
        x "tokenX": tensor(HALVES_OR_I8),
        /// `[He, Hq]`, as `FRACTAL_NZ` or with any strides.
        q_down "weightDq": tensor(WEIGHT),
        /// `[Hq, N * (D + Dr)]`, likewise.
        q_up "weightUqQr": tensor(WEIGHT),
        /// `[N, D, Hkv]`, with any strides.
        key_weight "weightUk": tensor(HALVES.any_strides()),
        /// `[He, Hkv + Dr]`, as `FRACTAL_NZ` or with any strides.
        kv_down "weightDkvKr": tensor(WEIGHT),
        /// `[Hq]`. Its dtype is that of every floating tensor but the scales.
        q_norm "rmsnormGammaCq": tensor(HALVES),
        /// `[Hkv]`.
        kv_norm "rmsnormGammaCkv": tensor(HALVES),
        /// `[T, Dr]`.
        sin "ropeSin": tensor(HALVES),
        /// `[T, Dr]`.
        cos "ropeCos": tensor(HALVES),
        /// The latents.
        kv_cache "kvCacheRef" mut: updated(CACHE),
        /// The rotary keys.
        kr_cache "krCacheRef" mut: updated(CACHE),
        /// For the modes with pages.
        index "cacheIndexOptional": tensor(INDEX) = null,
        /// For tokens of i8: a scale for each, `[T, 1]`.
        x_scales "dequantScaleXOptional": tensor(or_scalar(FLOAT32)) = null,
        /// For that weight of i8: `[1, Hq]`.
        q_down_scales "dequantScaleWDqOptional": tensor(FLOAT32) = null,
        /// For that weight of i8: `[1, N * (D + Dr)]`.
        q_up_scales "dequantScaleWUqQrOptional": tensor(FLOAT32) = null,
        /// For that weight of i8: `[1, Hkv + Dr]`.
        kv_down_scales "dequantScaleWDkvKrOptional": tensor(FLOAT32) = null,
        /// For that cache of i8: `[1, Hkv]`, or one number.
        kv_factors "quantScaleCkvOptional": tensor(or_scalar(FLOAT32)) = null,
        /// For that cache of i8: `[1, Dr]`, or one number.
        kr_factors "quantScaleCkrOptional": tensor(or_scalar(FLOAT32)) = null,
        /// For a `weightUqQr` of i8: `[1, Hq]`. Without them each is 1.
        smoothing "smoothScalesCqOptional": tensor(FLOAT32) = null,
        /// Where each sequence ends. Only `PA_BLK` modes read it, and need it if the tokens have one axis.
        ends "actualSeqLenOptional": tensor(INDEX) = null,
        /// Null.
        clip "kNopeClipAlphaOptional": tensor(ANY) = null => Reserved,
        /// Added to the mean square of cq.
        q_eps "rmsnormEpsilonCq": value(f64) = (1e-5),
        /// Added to the mean square of c.
        kv_eps "rmsnormEpsilonCkv": value(f64) = (1e-5),
        /// See above.
        cache_mode "cacheModeOptional" mut: value(CacheMode) = (CacheMode::Pages),
        /// 0 to 2, as the dtypes say. With cache mode 2, a 2 may stand for 1.
        weight_mode "weightQuantMode": value(usize) = null,
        /// 0 to 2, as the dtypes say.
        kv_mode "kvCacheQuantMode": value(usize) = null,
        /// 0 or 1, as the dtypes say.
        query_mode "queryQuantMode": value(usize) = null,
        /// 0: the caches lie apart.
        cache_repository "ckvkrRepoMode": value(i64) = (0) => Reserved,
        /// 0: so do their scales.
        scale_repository "quantScaleRepoMode": value(i64) = (0) => Reserved,
        /// It is for cache mode 3 alone.
        tile_size "tileSize": value(i64) = (128) => Ignored,
        /// The factor of cq.
        q_scale "qcQrScale": value(f64) = (1.0),
        /// The factor of the latents.
        kv_scale "kcScale": value(f64) = (1.0),
        /// `[T, N, Hkv]`.
        query "queryOut": output(HALVES_OR_I8),
        /// `[T, N, Dr]`.
        query_rope "queryRopeOut": output(HALVES),
        /// For queries of i8: `[T, N, 1]`. Otherwise it is left alone.
        query_scales "dequantScaleQNopeOutOptional": output(FLOAT32) = null,
        /// `[T, Hq]`: cq, of the dtype of `weightUqQr`. It is written if it is given.
        compressed "queryNormOutOptional": output(HALVES_OR_I8) = null,
        /// For that output of i8: `[T, 1]`. Otherwise it is left alone.
        compressed_scales "dequantScaleQNormOutOptional": output(FLOAT32) = null,
    }
    lower: prologue::mla_prolog,
    reference: reference::mla::mla_prolog,
    samples: reference::mla::samples,
}
