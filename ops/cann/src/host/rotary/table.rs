use std::sync::Arc;

use opwright_core::{FLOAT, INDEX, Result, ensure, expect};
use posembedding::ROPE;

use crate::host::moe::index_in;
use crate::host::{like, typed};
use crate::lowering::Steps;
use crate::reference;

entry_points! {
    /// Rotates queries and keys by the angles that a table has for each token's position.
    ///
    /// Only the first `rot` features of each head rotate. The rest are copied.
    struct CachedRope, CachedRopeValues;
    formula: "cos, sin = split(cosSinCache[positions[t]])\n\
              x[a], x[b] = x[a] * cos[i] - x[b] * sin[i], x[b] * cos[i] + x[a] * sin[i]",
    versions {
        ROPE_WITH_SIN_COS_CACHE = "aclnnRopeWithSinCosCache" in "aclnn_rope_with_sin_cos_cache.h";
    }
    parameters {
        /// `[T]`, or `[3, T]` with sections.
        positions "positions": tensor(INDEX),
        /// `[T, heads * headSize]`.
        q "queryIn": tensor(FLOAT),
        /// Likewise, with heads of its own.
        k "keyIn": tensor(FLOAT),
        /// `[positions, rot]`, of the queries' dtype: rot/2 cosines, and then as many sines.
        cache "cosSinCache": tensor(FLOAT),
        /// How many pairs take their position from each row of `positions`. A first one of 0 is as null.
        sections "mropeSection": value(Arc<[i64]>) = null,
        /// At least rot.
        size "headSize": value(usize),
        /// Whether pair i is (i, i + rot/2), or else (2i, 2i + 1).
        neox "isNeoxStyle": value(bool) = (true),
        /// Like `queryIn`. It may be that.
        q_out "queryOut" mut: output(FLOAT.may_replace(&["queryIn"])),
        /// Like `keyIn`. It may be that.
        k_out "keyOut" mut: output(FLOAT.may_replace(&["keyIn"])),
    }
    lower: cached_rope,
    reference: reference::rotary::cached_rope,
    samples: reference::rotary::cached_rope_samples,
}

fn cached_rope<'a>(args: &CachedRope<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &CachedRope { positions, q, k, cache, size, neox, q_out, k_out, .. } = args;
    let ([tokens, _], [known, rotated]) = (
        expect::axes("q", &q, ["T", "heads * headSize"])?,
        expect::axes("cache", &cache, ["positions", "rot"])?,
    );
    ensure!(size > 0, Value, "size", "1 or more", size);
    expect::dtype("cache", &cache, q.dtype())?;
    ensure!(
        rotated <= size && rotated.is_multiple_of(2),
        Shape,
        "cache",
        format!("an even width of at most {size}"),
        cache
    );
    let (half, sections) = (
        rotated / 2,
        args.sections.as_deref().filter(|sections| sections.first().is_some_and(|&first| first != 0)),
    );
    let mut ends = [half; 3];
    if let Some(sections) = sections {
        let fits = sections.len() == 3 && sections.iter().all(|pairs| (0..=half as i64).contains(pairs));
        let expected = || format!("three counts that add up to {half}");
        ensure!(
            fits && sections.iter().sum::<i64>() == half as i64,
            Value,
            "sections",
            expected(),
            format!("{sections:?}")
        );
        (ends[0], ends[1]) = (sections[0] as usize, (sections[0] + sections[1]) as usize);
    }
    expect::shape("positions", &positions, &[3, tokens][usize::from(sections.is_none())..])?;

    steps.serial("check the positions", [], |[]| {
        (0..positions.len())
            .try_for_each(|at| index_in("positions", &positions, at, 0..known as i64).map(drop))
    })?;
    let (cos, sin) =
        (steps.scratch(q.dtype(), &[tokens, 1, rotated])?, steps.scratch(q.dtype(), &[tokens, 1, rotated])?);
    steps.rows("look up the angles", [cos, sin], &|token, tables| {
        for (section, pairs) in [0..ends[0], ends[0]..ends[1], ends[1]..half]
            .into_iter()
            .enumerate()
            .filter(|(_, pairs)| !pairs.is_empty())
        {
            let angles = cache.row(positions.integer(section * tokens + token) as usize);
            for (table, angles) in
                tables.iter().zip([0, half].map(|first| angles.slice(first + pairs.start..first + pairs.end)))
            {
                match neox {
                    true => [0, half].iter().for_each(|first| {
                        table.slice(first + pairs.start..first + pairs.end).convert(angles)
                    }),
                    false => {
                        (0..2 * pairs.len()).for_each(|i| table.set(2 * pairs.start + i, angles.get(i / 2)))
                    }
                }
            }
        }
    })?;
    for ([name, out_name], x, out) in [(["q", "q_out"], q, q_out), (["k", "k_out"], k, k_out)] {
        let shape = [tokens, x.width() / size, size];
        typed(name, &x, &[q.dtype()], &[tokens, shape[1] * size])?;
        like(out_name, &out, &x)?;
        steps.call(
            &ROPE,
            args![x: x.reshape(&shape)?, cos, sin, interleaved: !neox],
            &[out.reshape(&shape)?],
        )?;
    }
    Ok(())
}
