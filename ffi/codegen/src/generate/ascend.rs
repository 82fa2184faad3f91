//! Each SoC's ops-info: the signatures of the operators that have kernels, in CANN's format.

use std::collections::BTreeMap;

use opwright::ascend::{Npu, Soc, Support};
use opwright::{DType, Definition, Draw, Layout, Plan, Tensor, Value};
use opwright_codegen::{Catalog, Constant, File, Kind, OPS_INFO, Operator, ops_info_name};
use serde_json::json;

pub fn files(catalog: &Catalog) -> Vec<File> {
    let file = |soc: Soc| {
        let entries: BTreeMap<_, _> =
            catalog.operators.iter().filter_map(|operator| entry(operator, soc)).collect();
        let text = serde_json::to_string_pretty(&entries).expect("its keys are strings");
        File::new(format!("{OPS_INFO}/{}", ops_info_name(soc.name())), text + "\n")
    };
    Soc::ALL.iter().copied().map(file).collect()
}

/// The prefix of the name keeps it from overriding one of CANN's own.
fn entry(operator: &Operator, soc: Soc) -> Option<(String, BTreeMap<String, serde_json::Value>)> {
    let definition =
        opwright::find(&operator.name).filter(|found| found.ascend_support() == Support::Kernels)?;
    let plans = plans(definition, soc.into());
    let tensor = |name: &str, required: bool, dtypes: Vec<DType>| {
        let formats = vec!["ND"; dtypes.len()].join(",");
        json!({
            "dtype": dtypes.iter().map(|dtype| dtype.long_name()).collect::<Vec<_>>().join(","),
            "format": formats,
            "name": name,
            "paramType": presence(required),
            "shape": "all",
            "unknownshape_format": formats,
        })
    };

    let (mut inputs, mut outputs, mut fields, mut attributes) =
        (Vec::new(), Vec::new(), BTreeMap::new(), Vec::new());
    for (index, param) in operator.params.iter().enumerate() {
        let kind = match param.kind {
            // An optional tensor that the SoC does not take.
            Kind::Tensor(_) | Kind::Updated(_)
                if plans.iter().any(|plan| plan.args()[index] == Value::Absent) =>
            {
                continue;
            }
            Kind::Tensor(_) | Kind::Updated(_) => {
                let dtypes = plans.iter().map(|plan| plan.args()[index].tensors()[0].dtype()).collect();
                inputs.push(tensor(&param.name, param.required, dtypes));
                // CANN writes an argument that is updated in place as an output of the same name.
                outputs.extend(inputs.last().filter(|_| matches!(param.kind, Kind::Updated(_))).cloned());
                continue;
            }
            Kind::Int | Kind::Count => "int",
            Kind::Float => "float",
            Kind::Bool => "bool",
            Kind::Choice { .. } => "str",
            _ => unreachable!("{} has an attribute with no form in ops-info", operator.name),
        };
        let mut attribute = json!({ "paramType": presence(param.required), "type": kind, "value": "all" });
        if let Some(default) = &param.default {
            attribute["defaultValue"] =
                if let Constant::Choice(name) = default { name.clone() } else { json!(default).to_string() }
                    .into();
        }
        attribute.sort_all_objects();
        fields.insert(format!("attr_{}", param.name), attribute);
        attributes.push(param.name.as_str());
    }
    for (index, output) in operator.outputs.iter().enumerate() {
        outputs.push(tensor(
            &output.name,
            output.when.is_none(),
            plans.iter().map(|plan| plan.outputs()[index].dtype()).collect(),
        ));
    }

    for (side, tensors) in [("input", inputs), ("output", outputs)] {
        fields.extend(
            tensors.into_iter().enumerate().map(|(index, tensor)| (format!("{side}{index}"), tensor)),
        );
    }
    fields.extend((!attributes.is_empty()).then(|| ("attr".into(), json!({ "list": attributes.join(",") }))));
    fields.insert("coreType".into(), json!({ "value": "AiCore" }));
    for flag in ["dynamicRankSupport", "dynamicShapeSupport"] {
        fields.insert(flag.into(), json!({ "flag": "true" }));
    }
    (!plans.is_empty()).then(|| (operator.ascend_name(), fields))
}

fn presence(required: bool) -> &'static str {
    if required { "required" } else { "optional" }
}

/// A plan for each combination of dtypes that the SoC takes, from a sample that has the most tensors among
/// those whose options have kernels.
fn plans(definition: &'static Definition, npu: Npu) -> Vec<Plan> {
    // This SoC has every dtype, so it refuses a sample only for its options.
    let fullest = Npu::from(Soc::Ascend910b);
    let tensors = |sample: &[Value<Tensor>]| {
        let args = sample.iter().map(|value| value.map(|tensor| tensor.on(fullest.device))).collect();
        let plan = Plan::new(definition, args, None, &fullest.into()).ok()?;
        Some(sample.iter().flat_map(Value::tensors).count() + plan.outputs().len())
    };
    let samples = definition.samples(&mut Draw::new(DType::F32, 1));
    let most = samples.iter().filter_map(|sample| tensors(sample)).max();
    let fitting = samples.iter().filter(|sample| most.is_some() && tensors(sample) == most);
    // An option may rule out some dtypes, as an `alpha` that is not whole does integers.
    fitting
        .map(|sample| plans_in_each_dtype(definition, sample, npu))
        .max_by_key(Vec::len)
        .unwrap_or_default()
}

fn plans_in_each_dtype(definition: &'static Definition, sample: &[Value<Tensor>], npu: Npu) -> Vec<Plan> {
    let mut calls = vec![Vec::new()];
    for (param, value) in definition.params.iter().zip(sample) {
        let typed = |dtype| {
            value.map(|tensor| Layout::new(dtype, tensor.shape()).expect("samples are small").on(npu.device))
        };
        let accepts = param.kind.accepts().filter(|_| !value.tensors().is_empty());
        let dtypes = accepts.map_or(&[DType::F32][..], |accepts| accepts.dtypes);
        calls = calls
            .iter()
            .flat_map(|call| dtypes.iter().map(move |&dtype| [&call[..], &[typed(dtype)]].concat()))
            .collect();
    }
    calls.into_iter().filter_map(|args| Plan::new(definition, args, None, &npu.into()).ok()).collect()
}
