//! Properties of the plans for every SoC, over samples, real models' shapes and random ones.

use std::collections::BTreeSet;

use opwright::ascend::{Npu, Soc, Support};
use opwright::{DType, Definition, Draw, ErrorKind, Layout, Plan, Result, Value};
use opwright_core::npu::Memory;

fn plan(definition: &'static Definition, args: Vec<Value<Layout>>, npu: Npu) -> Result<Plan> {
    let args = definition
        .with_defaults(args)?
        .iter()
        .map(|value| value.map(|layout| layout.on(npu.device)))
        .collect();
    Plan::new(definition, args, None, &npu.into())
}

fn variants() -> impl Iterator<Item = Npu> {
    let all = Soc::ALL.iter().copied().flat_map(Soc::variants).map(|(name, _)| name.parse::<Npu>().unwrap());
    all.fold(Vec::new(), |mut distinct, npu| {
        distinct.extend((!distinct.contains(&npu)).then_some(npu));
        distinct
    })
    .into_iter()
}

/// Returns whether there was a plan. The one excuse for none is a dtype that the SoC lacks.
#[track_caller]
fn holds(definition: &'static Definition, args: Vec<Value<Layout>>, npu: Npu) -> bool {
    let dtype = args[0].tensors()[0].dtype();
    let plan = match plan(definition, args, npu) {
        Ok(plan) => plan,
        Err(error) => {
            assert!(
                error.kind() == ErrorKind::Unsupported && !npu.soc.cube_dtypes().contains(&dtype),
                "{error}"
            );
            return false;
        }
    };
    for launch in plan.launches() {
        let (tiles, buffers) = (&launch.tiles, launch.tiles.buffers);
        let on_cube = buffers.sums > 0;
        assert!(Memory::ALL.iter().all(|&memory| buffers.bytes(memory) <= npu.room(memory)), "{plan}");
        let sizes = [
            buffers.input,
            buffers.output,
            buffers.scratch,
            buffers.drain,
            buffers.left_l1,
            buffers.right_l1,
        ];
        assert!(sizes.iter().all(|bytes| bytes % 32 == 0), "{plan}");
        assert!([buffers.left, buffers.right, buffers.sums].iter().all(|bytes| bytes % 512 == 0), "{plan}");

        // Every core that there is a tile for has one, unless the work is of a kind that cannot be shared.
        let available = usize::from(if on_cube { npu.cube_cores } else { npu.vector_cores });
        let cores = tiles.cores as usize;
        let alone = launch.kernel == "sort" || launch.kernel != "product" && !npu.soc.moves_bytes();
        if launch.kernel == "write_cache" {
            // Its tiles go to cores by their slots, and not in turn.
            let tokens = plan.args()[0].tensors()[0].shape()[0];
            assert!(cores == available.min(tokens) || alone && cores == 1, "{plan}");
            continue;
        }
        assert!(
            cores <= available && (cores >= available.min(tiles.count()) || alone && cores == 1),
            "{plan}"
        );
        if tiles.count() > 1 << 15 {
            continue;
        }
        let shares: Vec<Vec<_>> = (0..cores).map(|core| tiles.of_core(core).collect()).collect();
        let area = |[rows, columns]: &[std::ops::Range<u64>; 2]| {
            (rows.end - rows.start) * (columns.end - columns.start)
        };
        let (counts, loads): (Vec<_>, Vec<u64>) =
            shares.iter().map(|share| (share.len(), share.iter().map(area).sum::<u64>())).unzip();
        assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1, "{plan}");
        // No vector core has much more than its share: a third more, and a row or the least piece of one.
        let (fair, grain) = ((tiles.rows * tiles.columns).div_ceil(cores as u64), tiles.tile_columns);
        assert!(on_cube || *loads.iter().max().unwrap() <= fair + fair / 3 + grain, "{plan}");

        // In order, each tile starts where the last one ended, and the last ends the matrix.
        let mut all = shares.concat();
        all.sort_by_key(|[rows, columns]| (rows.start, columns.start));
        let end = all.iter().fold((0..0, tiles.columns), |(band, column), [rows, columns]| {
            let follows = if column == tiles.columns {
                rows.start == band.end && columns.start == 0
            } else {
                *rows == band && columns.start == column
            };
            assert!(follows && !rows.is_empty() && !columns.is_empty(), "{plan}");
            (rows.clone(), columns.end)
        });
        assert_eq!((end.0.end, end.1), (tiles.rows, tiles.columns), "{plan}");
    }
    // The last launch writes the first output.
    if definition.ascend_support() == Support::Kernels
        && definition.family != "attention"
        && !["route", "rope", "rope_in_place"].contains(&definition.name)
    {
        let (out, last) = (plan.outputs()[0], plan.launches().last().map(|launch| launch.tiles));
        assert!(
            out.is_empty() || last.is_some_and(|tiles| tiles.rows * tiles.columns == out.len() as u64),
            "{plan}"
        );
    }
    true
}

#[test]
fn every_sample_has_a_sound_plan() {
    let mut unplanned = BTreeSet::new();
    for definition in opwright::definitions().filter(|definition| definition.entry_point.is_none()) {
        if definition.ascend_support() == Support::None {
            unplanned.insert(definition.name);
            continue;
        }
        for sample in DType::FLOATS.iter().flat_map(|&dtype| definition.samples(&mut Draw::new(dtype, 1))) {
            if opwright_tests::is_refused_on_npus(definition, &sample) {
                continue;
            }
            let args: Vec<_> = sample.iter().map(|value| value.map(|tensor| *tensor.layout())).collect();
            for npu in variants() {
                let planned = holds(definition, args.clone(), npu);
                assert!(planned || definition.name == "add" || npu.soc.cube_dtypes() != DType::FLOATS);
            }
        }
    }
    assert!(
        unplanned.iter().all(|name| name.ends_with("_backward")
            || name.contains("pack")
            || name.contains("layer_norm")
            || ["activate", "cast", "gate", "gated_rms_norm", "multiply"].contains(name)
            || ["causal_conv", "gated_delta_rule", "mamba2_scan"].contains(name)
            || ["latent_attention", "mla_prologue", "top_keys"].contains(name)
            || ["window_pool", "top_blocks", "block_sparse_attention"]
                .contains(&name.trim_start_matches("paged_"))
            || ["quantize", "quantized_permute", "permute_by_map"].contains(name)
            || ["barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"].contains(name)
            || ["embedding", "linear_cross_entropy", "rope_tables", "sample"].contains(name)),
        "{unplanned:?}"
    );
}

#[test]
fn random_shapes_have_sound_plans() {
    let (mut draw, mut planned) = (Draw::new(DType::F32, 5), 0);
    for _ in 0..150 {
        // As likely to be tiny as huge, and as often round as not.
        let mut size = |bits: usize| {
            let size = 1 << draw.below(bits + 1);
            if draw.below(2) == 0 { size } else { 1 + draw.below(size) }
        };
        let [t, h, i, e, k, d, heads] = [13, 14, 14, 8, 3, 8, 5].map(&mut size);
        let dtype = DType::FLOATS[draw.below(3)];
        let of = |dtype, shape: &[usize]| Value::Tensor(Layout::new(dtype, shape).unwrap());
        let (float, index, int) = (
            |shape: &[usize]| of(dtype, shape),
            |shape: &[usize]| of(DType::I32, shape),
            |n: usize| Value::Int(n as i64),
        );
        let calls = [
            ("add", vec![float(&[t, h]), float(&[t, h])]),
            ("add", vec![float(&[t, h]), float(&[h])]),
            ("rms_norm", vec![float(&[t, h]), float(&[h])]),
            ("add_rms_norm", vec![float(&[t, h]), float(&[t, h]), float(&[h])]),
            ("rope", vec![float(&[t, heads, 2 * d + k]), float(&[t, 1, 2 * d]), float(&[t, 1, 2 * d])]),
            ("route", vec![float(&[t, e + k]), int(k)]),
            ("permute", vec![float(&[t, h]), index(&[t, k]), int(e)]),
            ("unpermute", vec![float(&[t * k, h]), index(&[t, k])]),
            ("linear", vec![float(&[t, h]), float(&[i, h])]),
            ("grouped_linear", vec![float(&[t, h]), float(&[e, i, h]), index(&[e])]),
            ("gated_ffn", vec![float(&[t, h]), float(&[2 * i, h]), float(&[h, i])]),
            (
                "fused_moe",
                vec![
                    float(&[t, h]),
                    float(&[e, 2 * i, h]),
                    float(&[e, h, i]),
                    index(&[t, k]),
                    float(&[t, k]),
                ],
            ),
            (
                "attention",
                vec![float(&[k, heads * 2, t, d]), float(&[k, heads, h, d]), float(&[k, heads, h, d])],
            ),
            (
                "paged_attention",
                vec![
                    float(&[e, heads, d]),
                    float(&[t, 16, 1, d]),
                    float(&[t, 16, 1, d]),
                    index(&[e, t]),
                    index(&[e]),
                ],
            ),
        ];
        for (name, args) in calls {
            planned +=
                variants().filter(|&npu| holds(opwright::find(name).unwrap(), args.clone(), npu)).count();
        }
    }
    assert!(planned > 150 * 14 * 7, "{planned}");
}

#[test]
fn a_dtype_that_a_soc_lacks_is_refused() {
    let refusal = |name, dtype, soc: Soc| {
        let x = Value::Tensor(Layout::new(dtype, &[4, 4]).unwrap());
        let error = plan(opwright::find(name).unwrap(), vec![x.clone(), x], soc.into()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        error.to_string()
    };
    assert_eq!(
        refusal("add", DType::Bf16, Soc::Ascend310p),
        "add: x: expected f32 or f16 on ascend310p, got bf16[4, 4]"
    );
    assert_eq!(
        refusal("add", DType::I64, Soc::Ascend910b),
        "add: x: expected i16 or i32 on ascend910b, got i64[4, 4]"
    );
    assert!(refusal("linear", DType::F32, Soc::Ascend310p).contains("f16 for the cube unit of ascend310p"));
    assert!(refusal("linear", DType::F16, Soc::KirinX90).contains("keeps its sums in f32"));
}

#[test]
fn a_soc_is_named_in_any_case_or_by_a_variant() {
    for (text, soc, cores) in [
        ("ascend310p", Soc::Ascend310p, 8),
        ("Ascend310P1", Soc::Ascend310p, 10),
        (" ASCEND910B ", Soc::Ascend910b, 24),
        ("Ascend910B3", Soc::Ascend910b, 20),
        ("910b4-1", Soc::Ascend910b, 20),
        ("Ascend 910B2C", Soc::Ascend910b, 24),
        ("ascend910_93", Soc::Ascend910_93, 24),
        ("Ascend910_9372", Soc::Ascend910_93, 20),
        ("ascend910_95", Soc::Ascend950, 36),
        ("Ascend950PR_9579", Soc::Ascend950, 28),
        ("Ascend950DT_9596", Soc::Ascend950, 36),
        ("Ascend950PR_957b", Soc::Ascend950, 28),
        ("Ascend950DT_95A1", Soc::Ascend950, 36),
        ("Ascend950DT_9582x", Soc::Ascend950, 32),
        ("ascend310p3vir01", Soc::Ascend310p, 8),
        ("Ascend910B4vir05_1c_8g", Soc::Ascend910b, 20),
        ("Kirin X90", Soc::KirinX90, 1),
    ] {
        let npu: Npu = text.parse().unwrap();
        assert_eq!((npu.soc, npu.cube_cores), (soc, cores), "{text}");
    }
    for text in [
        "",
        "ascend",
        "ascend910",
        "Ascend910A",
        "Ascend910B",
        "ascend310b",
        "ascend910bx",
        "ascend950x",
        "Ascend910B3!",
        "kirinx901",
        "h100",
    ] {
        assert!(text.parse::<Npu>().unwrap_err().to_string().contains(&format!("{text:?}")), "{text}");
    }
}

#[test]
fn a_launch_has_at_least_one_core_and_no_more_than_can_report() {
    let matrix = Value::Tensor(Layout::new(DType::F16, &[4096, 4096]).unwrap());
    for (described, used) in [(0, 1), (1000, 128)] {
        let mut npu = Npu::from(Soc::Ascend910b);
        (npu.cube_cores, npu.vector_cores) = (described, described);
        let plan = plan(&opwright::LINEAR, vec![matrix.clone(); 2], npu).unwrap();
        assert_eq!(plan.launches().iter().map(|launch| launch.tiles.cores).collect::<Vec<_>>(), [used; 2]);
    }
}
