//! Timing on a GPU. Calls are queued back to back, so launches hide behind the work before them.

use std::time::{Duration, Instant};

use anyhow::Result;
use opwright::cuda::{DeviceTensor, Stream};
use opwright::{DType, Definition, Draw, Layout, Plan, Tensor, Value};

use super::ceiling::Ceilings;
use super::timing::{COLD_BYTES, MIN_CALLS, in_turn};

/// Each time is the mean of a batch that lasts about this long, beside which the wait for it is nothing.
const BATCH: f64 = 2e-3;

/// Seconds for each call, in batches. `rotation` has the values that take turns, for each parameter.
pub fn times(
    stream: &Stream,
    definition: &'static Definition,
    rotation: &[Vec<Value<Tensor>>],
    seconds: Duration,
) -> Result<Vec<f64>> {
    let upload = |value: &Value<Tensor>| value.try_map(|tensor| stream.upload(tensor.view()));
    let mut rotation: Vec<Vec<_>> =
        rotation.iter().map(|values| values.iter().map(upload).collect()).collect::<Result<_, _>>()?;

    // SAFETY: planning reads only the layouts.
    let plan = Plan::for_views(
        definition,
        &unsafe { definition.lend(in_turn(&mut rotation, 0)) },
        None,
        &stream.hardware(),
    )?;
    let mut outputs =
        plan.outputs().iter().map(|layout| stream.allocate(layout)).collect::<Result<Vec<_>, _>>()?;
    let mut outputs: Vec<_> = outputs.iter_mut().map(DeviceTensor::view_mut).collect();
    let mut workspace = stream.allocate(&Layout::new(DType::U8, &[plan.workspace_size()])?)?;
    batches(stream, seconds, |call| {
        // SAFETY: the stream does one call at a time, and freeing any of this memory waits for the device first.
        unsafe {
            let args = definition.lend(in_turn(&mut rotation, call));
            Ok(plan.enqueue(stream, &args, &mut outputs, workspace.view_mut())?)
        }
    })
}

fn batches(
    stream: &Stream,
    seconds: Duration,
    mut queue: impl FnMut(usize) -> Result<()>,
) -> Result<Vec<f64>> {
    let mut calls = 0..;
    let mut time = |count: usize| {
        let start = Instant::now();
        calls.by_ref().take(count).try_for_each(&mut queue)?;
        stream.synchronize()?;
        anyhow::Ok(start.elapsed().as_secs_f64() / count as f64)
    };
    // The first call loads the kernels.
    time(1)?;
    let (count, start, mut times) = ((BATCH / time(MIN_CALLS)?).ceil() as usize, Instant::now(), Vec::new());
    while times.len() < MIN_CALLS || start.elapsed() < seconds {
        times.push(time(count)?);
    }
    Ok(times)
}

/// The rate of a copy, counting both reads and writes, and those of large square products.
pub fn ceilings(stream: &Stream) -> Result<Ceilings> {
    const TRIAL: Duration = Duration::from_millis(20);
    const SIDE: usize = 4096;
    let best = |times: Vec<f64>| times.into_iter().fold(f64::INFINITY, f64::min) * 1e9;
    let layout = Layout::new(DType::U8, &[2 * COLD_BYTES])?;
    let (mut to, from) = (stream.allocate(&layout)?, stream.allocate(&layout)?);
    // SAFETY: both have these bytes, and freeing them waits for the device first.
    let copy =
        |_| Ok(unsafe { stream.transfer(to.view_mut().as_mut_ptr(), from.view().as_ptr(), layout.len()) }?);
    let read_gbps = 2.0 * layout.len() as f64 / best(batches(stream, TRIAL, copy)?);

    let product = |dtype| {
        let Some(linear) = opwright::find("linear") else { return anyhow::Ok(f64::INFINITY) };
        let matrix = || Value::Tensor(Draw::new(dtype, 1).floats(&[SIDE, SIDE]));
        let rotation: Vec<_> =
            linear.with_defaults(vec![matrix(), matrix()])?.into_iter().map(|value| vec![value]).collect();
        Ok(2.0 * (SIDE as f64).powi(3) / best(times(stream, linear, &rotation, TRIAL)?))
    };
    Ok(Ceilings {
        f32_gflops: product(DType::F32)?,
        bf16_gflops: product(DType::Bf16)?,
        int8_gflops: None,
        read_gbps,
    })
}
