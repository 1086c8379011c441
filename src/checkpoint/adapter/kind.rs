//! What a file is and which models it is for, so that a wrong pairing can be explained.

use strum::Display;

use super::keys::{Factor, Key, Part};
use crate::bundle::names::{DENOISER, SECOND_TEXT_ENCODER};
use crate::checkpoint::{TensorFile, contents};
use crate::error::Message;

/// The end of the flat name of a layer that reads the prompt's context.
pub const CONTEXT_READER: &str = "attn2_to_k";

#[derive(Clone, Copy, PartialEq, Display)]
pub enum Architecture {
    #[strum(to_string = "SD 1")]
    Sd1,
    #[strum(to_string = "SD 2")]
    Sd2,
    #[strum(to_string = "SDXL")]
    Sdxl,
    #[strum(to_string = "SD 3 or another diffusion transformer")]
    Transformer,
    #[strum(to_string = "FLUX")]
    Flux,
}

impl Architecture {
    /// That of a U-Net whose cross-attention reads this many channels.
    pub fn with_context_width(width: usize) -> Option<Self> {
        match width {
            768 => Some(Self::Sd1),
            1024 => Some(Self::Sd2),
            2048 => Some(Self::Sdxl),
            _ => None,
        }
    }

    /// That of a model with this layer, where its name tells.
    fn with_layer(layer: &str) -> Option<Self> {
        let has = |words: &[&str]| words.iter().any(|word| layer.contains(word));
        if has(&["double_blocks_", "single_blocks_", "single_transformer_blocks_"]) {
            Some(Self::Flux)
        } else if has(&["joint_blocks_", "transformer_transformer_blocks_"]) || layer.starts_with("transformer_blocks_")
        {
            Some(Self::Transformer)
        } else {
            None
        }
    }
}

/// What can be told of an adapter without a model.
pub struct Kind {
    pub method: &'static str,
    pub architecture: Option<Architecture>,
    /// Whether it has layers that only SDXL has.
    has_sdxl_layers: bool,
}

impl Kind {
    /// `None` if the file is no adapter.
    pub fn of(file: &TensorFile) -> Option<Self> {
        // A whole checkpoint may have been saved with some of an adapter's tensors left in it.
        if 2 * file.keys().filter_map(Key::parse).count() < file.keys().count() {
            return None;
        }
        let mut method = None;
        let mut by_width = None;
        let mut by_names = Vec::new();
        let mut has_sdxl_layers = false;
        for text in file.keys() {
            let Some(Key { layer, part, .. }) = Key::parse(text) else { continue };
            method = match part {
                Part::DoraScale | Part::OutputMagnitudes => Some("DoRA"),
                Part::Lora(_) => method.or(Some("LoRA")),
                Part::Loha(..) => method.or(Some("LoHa")),
                Part::Lokr(..) => method.or(Some("LoKr")),
                Part::Alpha | Part::Diff | Part::BiasDiff => method,
            };
            if matches!(part, Part::Diff | Part::BiasDiff) && method.is_none() {
                method = Some("LyCORIS");
            }
            let is_down = matches!(part, Part::Lora(Factor::Down) | Part::Loha(_, Factor::Down) | Part::Diff);
            if is_down && layer.component == DENOISER && layer.layer.ends_with(CONTEXT_READER) {
                by_width = file.shape(text).and_then(|shape| Architecture::with_context_width(*shape.get(1)?));
            }
            by_names.extend(Architecture::with_layer(&layer.layer));
            has_sdxl_layers |= layer.component == SECOND_TEXT_ENCODER || layer.layer.contains("_transformer_blocks_1_");
        }
        // Some of FLUX's layers are named as SD 3's are.
        let by_name = by_names.iter().find(|&&other| other == Architecture::Flux).or(by_names.first());
        Some(Self { method: method?, architecture: by_name.copied().or(by_width), has_sdxl_layers })
    }

    /// Its architecture, or else a guess that is good enough for a message.
    pub fn likely_architecture(&self) -> Option<Architecture> {
        self.architecture.or(self.has_sdxl_layers.then_some(Architecture::Sdxl))
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "a {} adapter", self.method)?;
        self.likely_architecture().map_or(Ok(()), |architecture| write!(formatter, " for {architecture}"))
    }
}

/// What the file is, such as "a LoRA adapter for SDXL". `None` if it is no adapter.
pub fn describe(file: &TensorFile) -> Option<String> {
    Kind::of(file).map(|kind| kind.to_string())
}

/// What a file that is no adapter is, and what to do with it.
pub fn explain_other(file: &TensorFile) -> Message {
    let unknown = || file.keys().next().map_or("it holds no tensors".into(), unknown_key).into();
    contents::explain(file, "an adapter").unwrap_or_else(unknown)
}

pub fn unknown_key(key: &str) -> String {
    format!("its tensor `{key}` is no part of a LoRA, LoCon, DoRA, LoHa or LoKr adapter, which are the kinds that work")
}
