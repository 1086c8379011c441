//! Between the library's fields and enums, and the command line's flags and their values.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use fewstep::{Field, InvalidRequest};
use strum::{EnumMessage, VariantArray};

/// What stands for standard input or output where an option takes a file.
pub const STANDARD_STREAM: &str = "-";

/// The flag for a field that a message names.
pub fn spell(field: Field) -> String {
    match field {
        Field::Count => "--batch-count".into(),
        Field::Image => "--init-image".into(),
        Field::Adapters => "--lora".into(),
        Field::Embeddings => "--embedding".into(),
        Field::Component => "--network".into(),
        Field::TuneSteps => "fewstep tune --steps".into(),
        Field::TuneVariance => "fewstep tune --variance analytic".into(),
        Field::TrainVariance => "fewstep finetune --variance".into(),
        Field::ExportPack => "fewstep export --pack".into(),
        Field::ExportPackTensorrt => "fewstep export --pack-tensorrt".into(),
        _ => format!("--{}", field.to_string().replace('_', "-")),
    }
}

/// Parses one of the library's enums by its variants' own names, and lists them with their descriptions.
pub fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantArray + EnumMessage + Copy + Into<&'static str> + Send + Sync + 'static,
{
    let possible = T::VARIANTS.iter().map(|&variant| {
        let help = variant.get_documentation().unwrap_or_default().trim_end_matches('.');
        PossibleValue::new(variant.into()).help(help)
    });
    PossibleValuesParser::new(possible)
        .try_map(|name| T::VARIANTS.iter().copied().find(|&variant| variant.into() == name).ok_or("no such value"))
}

/// The error of a wrong call.
pub fn invalid(message: String) -> anyhow::Error {
    InvalidRequest(message.into()).into()
}

/// Returns the error of a wrong call, with this format, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($format:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::flags::invalid(format!($($format)+)));
        }
    };
}
pub(crate) use require;
