//! What people type for the `opwright` command, and the files that they give it. The first byte says which.

use std::io::Write;

use opwright::ascend::Npu;
use opwright::{DType, Device, Draw, Hardware, Isa, Plan, Value};
use opwright_tests::cases::Case;
use tempfile::NamedTempFile;

use crate::call::{Call, Packer};
use crate::files::Inputs;
use crate::workload;

pub fn run(input: &[u8]) -> bool {
    let Some((kind, rest)) = input.split_first() else { return false };
    let text = String::from_utf8_lossy(rest);
    match kind {
        b'W' => workload::load(Some(file(rest).path())).is_ok_and(|workloads| {
            let is_call = |w: &workload::Workload| call(&w.operator, &w.arguments, &Inputs::default());
            workloads.iter().all(|workload| Packer::new(&workload.packing).is_ok() && is_call(workload))
        }),
        b'S' => Inputs::open(&[file(rest).path().into()]).is_ok_and(|inputs| call("add", &[], &inputs)),
        b'N' => {
            text.parse::<DType>().is_ok()
                | text.parse::<Device>().is_ok()
                | text.parse::<Isa>().is_ok()
                | text.parse::<Npu>().is_ok()
        }
        _ => {
            let words: Vec<_> = text.split(' ').map(String::from).collect();
            call(&words[0], &words[1..], &Inputs::default())
        }
    }
}

/// Plans it for a processor, a GPU and an NPU, and draws its tensors if they are small.
fn call(operator: &str, arguments: &[String], inputs: &Inputs) -> bool {
    let Ok(call) = Call::parse(operator, arguments, inputs) else { return false };
    let npu: Npu = "ascend910b".parse().unwrap();
    for hardware in [Hardware::new(Isa::Scalar, 4), opwright::cuda::Gpu::H100.into(), npu.into()] {
        let layouts = call.layouts().iter().map(|value| value.map(|x| x.on(hardware.device()))).collect();
        _ = Plan::new(call.definition, layouts, None, &hardware).map(|plan| plan.to_string());
    }
    let is_small = call.layouts().iter().flat_map(Value::tensors).all(|layout| layout.len() < 2000);
    !is_small || call.load_all(&mut Draw::new(DType::F32, 1)).is_ok()
}

fn file(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds: Vec<String> =
        ["Nbfloat16", "Ncuda:1", "NAVX-512", "NAscend910B3", "Nnone", "Cadd x=i32[2x3]:0..9 y=i32[3]:1,2,3"]
            .map(String::from)
            .into();
    let workloads = include_str!("../../../ffi/cli/workloads.json").lines().filter(|line| line.contains('{'));
    seeds.extend(workloads.map(|line| format!("W[{}]", line.trim_end_matches(','))));
    let header = r#"{"x":{"dtype":"F16","shape":[2],"data_offsets":[0,4]},"y":{"dtype":"F16","shape":[],"data_offsets":[4,6]}}"#;
    seeds.push(format!("S{}\0\0\0\0\0\0\0{header}123456", header.len() as u8 as char));
    for definition in opwright::definitions() {
        seeds.extend(Case::samples(definition, DType::Bf16).iter().rev().take(3).map(typed));
    }
    seeds.into_iter().map(String::into_bytes).collect()
}

fn typed(Case { definition, args }: &Case) -> String {
    let argument = |(param, value): (&opwright::Param, &Value<_>)| {
        let value =
            value.map(|x: &opwright_tests::cases::Operand| format!("{}{:?}", x.stored.dtype, x.shape));
        let text = match &value {
            Value::Absent | Value::Handle(_) => return None,
            Value::Tensor(_) | Value::Tensors(_) => value.tensors().join("+"),
            other => other.to_string(),
        };
        Some(format!(" {}={}", param.name, text.replace(' ', "")))
    };
    format!(
        "C{}{}",
        definition.name,
        definition.params.iter().zip(args).filter_map(argument).collect::<String>()
    )
}
