//! The library's enums as the values of options, under their own names and descriptions.

use clap::builder::PossibleValue;
use strum::{EnumMessage, VariantArray};

macro_rules! option_values {
    ($($name:ty),+) => {$(
        impl clap::ValueEnum for $name {
            fn value_variants<'a>() -> &'a [Self] {
                Self::VARIANTS
            }

            fn to_possible_value(&self) -> Option<PossibleValue> {
                let help = self.get_documentation().map(|text| text.trim_end_matches('.'));
                Some(PossibleValue::new(<&str>::from(self)).help(clap::builder::Resettable::from(help.map(Into::into))))
            }
        }
    )+};
}

option_values!(crate::Backend, crate::Precision, crate::InstructionSet, crate::bundle::Role);
option_values!(crate::Sampler, crate::Spacing, crate::Variance, crate::BetaSchedule, crate::Prediction);
#[cfg(feature = "train")]
option_values!(crate::Process);
