//! One of a checkpoint's text encoders, with its tokenizer.

use anyhow::{Result, ensure};

use super::version::{Role, Version};
use crate::bundle::{BundleWriter, Ports, TextEncoder, WrittenComponent};
use crate::checkpoint::tokenizer::{self, TokenizerFiles};
use crate::checkpoint::{Checkpoint, KeyNames};
use crate::export::import::ForeignGraph;
use crate::family::common::clip::{ClipConfig, Extent, Reading};
use crate::family::common::single_file::Network;
use crate::family::common::weights_file::{Size, Weights, WeightsPlace};
use crate::progress::Progress;

/// A start mark, one token and an end mark.
const FEWEST_TOKENS: usize = 3;

pub struct TextEncoderFiles {
    role: Role,
    pub config: ClipConfig,
    weights: WeightsPlace,
    vocabulary: Vocabulary,
    /// 1 if the model reads its last layer, and 2 for the one before.
    clip_skip: usize,
}

enum Vocabulary {
    Files(TokenizerFiles),
    BuiltIn { pad_token: &'static str },
}

pub struct WrittenTextEncoder {
    pub component: WrittenComponent,
    pub description: TextEncoder,
    pub tokens: usize,
    /// Whether it is someone else's graph, which takes nothing but tokens.
    pub is_foreign: bool,
}

impl TextEncoderFiles {
    /// Asks for no weights.
    pub fn in_folder(checkpoint: &Checkpoint, version: Version, role: Role) -> Result<Self> {
        let folder = format!("text_encoder{}/", role.folder_suffix);
        Ok(Self {
            role,
            config: ClipConfig::read(&checkpoint.require(&format!("{folder}config.json"))?)?,
            weights: WeightsPlace::in_folder(folder, KeyNames::Transformers, Size::Large),
            vocabulary: Vocabulary::Files(TokenizerFiles::locate(
                checkpoint,
                &format!("tokenizer{}", role.folder_suffix),
            )?),
            // diffusers saves Stable Diffusion 2 without the layer that it skips.
            clip_skip: if version == Version::Xl { 2 } else { 1 },
        })
    }

    /// `is_open_clip` tells Stable Diffusion 2's encoder from 1's.
    pub fn in_single_file(network: Network, role: Role, is_open_clip: bool) -> Result<Self> {
        /// The widths of the published encoders and their layers. A file may lack a last layer that is never read.
        const PUBLISHED: [(usize, usize); 3] = [(768, 12), (1024, 24), (1280, 32)];
        let clip_skip = if role.reading == Reading::Normalised && !is_open_clip { 1 } else { 2 };
        let mut config = ClipConfig::from_fields(network.config)?;
        if PUBLISHED.contains(&(config.hidden_size, config.num_hidden_layers + 1)) {
            config.num_hidden_layers += 1;
        }
        let vocabulary = Vocabulary::BuiltIn { pad_token: if is_open_clip { "!" } else { tokenizer::END } };
        Ok(Self { role, config, weights: WeightsPlace::SingleFile(network.tensors), vocabulary, clip_skip })
    }

    pub fn locate_weights(&self, checkpoint: &Checkpoint) -> Result<()> {
        let is_onnx = self.weights.locate(checkpoint)?;
        ensure!(
            !is_onnx || self.role.reading == Reading::Normalised,
            "{} is SDXL as optimum's ONNX graphs, which fewstep does not read; use the checkpoint that it came from",
            checkpoint.name()
        );
        Ok(())
    }

    pub fn build(
        &self,
        checkpoint: &Checkpoint,
        writer: &BundleWriter,
        progress: &Progress,
    ) -> Result<WrittenTextEncoder> {
        let Self { role, ref config, clip_skip, .. } = *self;
        let tokenizer = match &self.vocabulary {
            Vocabulary::Files(files) => tokenizer::read(files)?,
            Vocabulary::BuiltIn { pad_token } => tokenizer::built_in(pad_token)?,
        };
        writer.add_file(role.tokenizer, &serde_json::to_vec(&tokenizer.json)?)?;
        let tokens = tokenizer.length.unwrap_or(usize::MAX).clamp(FEWEST_TOKENS, config.max_position_embeddings);
        let layers = config.num_hidden_layers;
        ensure!(
            clip_skip <= layers,
            "the {} network has one layer, but the model reads the one before its last",
            role.component
        );

        let component = writer.component(role.component)?;
        let weights = self.weights.open(checkpoint)?;
        let mut least_clip_skip = 1;
        let component = match &weights {
            Weights::Onnx(path) => {
                ForeignGraph::read(path)?.write(Ports::text_encoder(tokens, config.hidden_size), component, progress)?
            }
            Weights::Tensors(named) => {
                let needs_last_layer = clip_skip == 1 || role.reading == Reading::HiddenAndProjected;
                if !needs_last_layer && !config.has_last_layer(named) {
                    least_clip_skip = 2;
                }
                let extent = Extent { tokens, layers: layers + 1 - least_clip_skip, reading: role.reading };
                config.write(named, extent, component, progress)?
            }
        };
        let description = TextEncoder {
            component: role.component.into(),
            tokenizer: role.tokenizer.into(),
            pad_id: tokenizer.pad_id,
            width: config.hidden_size,
            layers,
            least_clip_skip,
            clip_skip,
        };
        Ok(WrittenTextEncoder { component, description, tokens, is_foreign: matches!(weights, Weights::Onnx(_)) })
    }
}
