//! The caches of each mode, as the pages and slots of the native operators.

use opwright_core::DType::{F32, I8, I64};
use opwright_core::{Result, ensure, expect};

use super::{CacheMode, MlaProlog};
use crate::host::moe::index_in;
use crate::host::{absent, present, typed};
use crate::lowering::{Numbers, Operand, Steps};

/// The bytes of a row that lie together in a tiled page.
const TILE_BYTES: usize = 32;

/// One of the two caches.
pub(super) struct Cache<'a> {
    given: Operand<'a>,
    /// In the order of its memory, if its pages are tiled. It may then be a copy.
    tiles: Option<Operand<'a>>,
    /// `[pages, P, chunks, features in a chunk]`.
    pub(super) pages: Operand<'a>,
}

impl<'a> Cache<'a> {
    pub(super) fn new(
        name: &str,
        given: Operand<'a>,
        width: usize,
        args: &MlaProlog<'a>,
        steps: &mut Steps<'a>,
    ) -> Result<Self> {
        let dtypes = [args.q_norm.dtype(), I8];
        if !args.cache_mode.has_pages() {
            ensure!(given.rank() == args.x.rank() + 1, Shape, name, "the tokens' axes, 1 and a width", given);
            let pages = if given.rank() == 3 { given.with_axis(0)? } else { given };
            typed(name, &given, &dtypes, args.per_token(&[1, width])?.shape())?;
            return Ok(Self { given, tiles: None, pages });
        }
        let [pages, page_size, _, _] = expect::axes("kv_cache", &args.kv_cache, ["pages", "P", "1", "Hkv"])?;
        typed(name, &given, &dtypes, &[pages, page_size, 1, width])?;
        if matches!(args.cache_mode, CacheMode::Pages | CacheMode::WholePages) {
            return Ok(Self { given, tiles: None, pages: given });
        }
        let chunk = TILE_BYTES / given.dtype().size();
        ensure!(
            width.is_multiple_of(chunk),
            Shape,
            name,
            format!("rows of whole tiles, which are {chunk} wide"),
            given
        );
        let tiles = steps.reshaped(given, &[pages, width / chunk, page_size, chunk])?;
        Ok(Self { given, tiles: Some(tiles), pages: tiles.transpose(1, 2)? })
    }

    pub(super) fn write_back(&self, steps: &mut Steps) -> Result<()> {
        self.tiles.map_or(Ok(()), |tiles| steps.write_back_reshaped(tiles, self.given))
    }
}

impl CacheMode {
    fn has_pages(self) -> bool {
        !matches!(self, Self::Padded | Self::Packed)
    }
}

impl<'a> MlaProlog<'a> {
    /// Each token's slot in `pages`, or -1.
    pub(super) fn slots(&self, pages: &Operand, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
        let tokens = self.x.rows();
        let slots = steps.scratch(I64, &[tokens])?;
        let [count, page_size] = [pages.shape()[0], pages.shape()[1]];
        if !self.cache_mode.has_pages() || tokens == 0 {
            absent("index", &self.index.filter(|_| tokens > 0), " for a cache without pages")?;
            return steps
                .rows("number the tokens", [slots], &|_, [slots]| {
                    (0..tokens).for_each(|token| slots.set_integer(token, token as i64));
                })
                .map(|()| slots);
        }
        let index = present("index", self.index, "for a cache of pages")?;
        if matches!(self.cache_mode, CacheMode::Pages | CacheMode::TiledPages) {
            ensure!(
                index.len() == tokens,
                Shape,
                "index",
                format!("a place for each of {tokens} tokens"),
                index
            );
            let capacity = count.saturating_mul(page_size).min(i64::MAX as usize) as i64;
            steps.serial("check the places", [slots], |[slots]| {
                for (token, slot) in slots.as_mut_slice::<i64>().iter_mut().enumerate() {
                    *slot = if index.integer(token) < 0 {
                        -1
                    } else {
                        index_in("index", &index, token, 0..capacity)?
                    };
                }
                Ok(())
            })?;
            return Ok(slots);
        }

        ensure!(page_size > 0, Shape, "kv_cache", "pages of at least one token", self.kv_cache);
        let ends = (self.x.rank() == 2)
            .then(|| present("ends", self.ends, "for whole pages and tokens of one axis"))
            .transpose()?;
        steps.serial("find each token's page", [slots], |[slots]| {
            let slots = slots.as_mut_slice::<i64>();
            let mut start = 0;
            let mut entry = 0;
            slots.fill(-1);
            for sequence in 0..ends.map_or(self.x.shape()[0], |ends| ends.len()) {
                let end = match &ends {
                    Some(ends) => index_in("ends", ends, sequence, start as i64..tokens as i64 + 1)? as usize,
                    None => start + self.x.shape()[1],
                };
                for run in slots[start..end].chunks_mut(page_size) {
                    ensure!(
                        entry < index.len(),
                        Index,
                        "index",
                        "a page for every P tokens of each sequence",
                        index
                    );
                    if index.integer(entry) >= 0 {
                        let first = index_in("index", &index, entry, 0..count as i64)? * page_size as i64;
                        run.iter_mut().zip(first..).for_each(|(slot, place)| *slot = place);
                    }
                    entry += 1;
                }
                start = end;
            }
            Ok(())
        })?;
        Ok(slots)
    }

    /// What multiplies the latents and the rotary keys, side by side, if a cache is of i8.
    pub(super) fn cache_factors(&self, steps: &mut Steps<'a>) -> Result<Option<Operand<'a>>> {
        let sides =
            [("kv_factors", self.kv_factors, self.kv_cache), ("kr_factors", self.kr_factors, self.kr_cache)];
        for (name, factors, cache) in sides {
            if cache.dtype() != I8 {
                absent(name, &factors, " unless that cache is i8")?;
            } else if cache.width() > 0 {
                let factors = present(name, factors, "for a cache of i8")?;
                let fits = factors.len() == 1 || factors.rows() == 1 && factors.width() == cache.width();
                ensure!(fits, Shape, name, format!("one number, or a row of {}", cache.width()), factors);
            }
        }
        if self.kv_factors.is_none() && self.kr_factors.is_none() {
            return Ok(None);
        }
        let joined = steps.scratch(F32, &[self.kv_cache.width().saturating_add(self.kr_cache.width())])?;
        steps.rows("join the caches' scales", [joined], &|_, [joined]| {
            let mut first = 0;
            for (_, factors, cache) in &sides {
                let numbers = match factors {
                    Some(factors) if factors.len() == 1 => Numbers::all(factors.float(0)),
                    Some(factors) if !factors.is_empty() => factors.row(0),
                    _ => Numbers::all(1.0),
                };
                joined.slice(first..first + cache.width()).compute([numbers], |[factor]| factor);
                first += cache.width();
            }
        })?;
        Ok(Some(joined))
    }
}
