//! diffusers' `ControlNetModel` (Zhang et al. 2023): a copy of a U-Net's down path, which also reads a picture, and whose
//! outputs are added to those of the U-Net's own.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::single_file;
use super::unet::{self, Features, UNet};
use super::unet_config::UNetConfig;
use super::weights_file::{Size, Weights, WeightsPlace};
use crate::bundle::names::{CONFIG, CONTROL, CONTROL_ENCODER, CONTROL_STRENGTH, DENOISER, IMAGE};
use crate::bundle::onnx::Attribute::Int;
use crate::bundle::{Bundle, BundleWriter, Manifest, Port, Ports, Scope, WrittenComponent};
use crate::checkpoint::config::{check_widths, class_name, fill_defaults, require_usual, without_nulls};
use crate::checkpoint::{Checkpoint, KeyNames};
use crate::export::{Activation, Builder, Conv2d, Graph, NamedTensors, WeightSource};
use crate::files;
use crate::progress::Progress;

/// What its tensors' names start with in the denoiser.
const PREFIX: &str = "controlnet";
const PICTURE_MODULE: &str = "controlnet_cond_embedding";

pub struct ControlNetFiles {
    network: UNetConfig,
    picture: PictureConfig,
    weights: WeightsPlace,
}

/// The layers that take the picture to the size of the latent.
#[derive(Deserialize)]
struct PictureConfig {
    #[serde(rename = "conditioning_embedding_out_channels")]
    widths: Vec<usize>,
    #[serde(rename = "controlnet_conditioning_channel_order")]
    channel_order: ChannelOrder,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ChannelOrder {
    Rgb,
    Bgr,
}

impl ControlNetFiles {
    /// Asks for no weights.
    pub fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let Some(file) = checkpoint.tensor_file()? else {
            let fields = files::read_json(&checkpoint.require(CONFIG)?)?;
            return Self::new(fields, WeightsPlace::in_folder("", KeyNames::Diffusers, Size::Large));
        };
        match single_file::control_net(file)? {
            Some(network) => Self::new(network.config, WeightsPlace::SingleFile(network.tensors)),
            None => bail!(single_file::misplaced(file, "a ControlNet")),
        }
    }

    fn new(fields: Map<String, Value>, weights: WeightsPlace) -> Result<Self> {
        let mut fields = without_nulls(fields, &[]);
        let class = class_name(&fields).unwrap_or("not set");
        ensure!(class == "ControlNetModel", "its _class_name is {class}, and only ControlNetModel is supported");
        require_usual(&fields, &json!({"global_pool_conditions": false, "conditioning_channels": 3}))?;
        let defaults = json!({"conditioning_embedding_out_channels": [16, 32, 96, 256], "controlnet_conditioning_channel_order": "rgb"});
        fill_defaults(&mut fields, &defaults);
        let picture: PictureConfig = files::parse(fields.clone())?;
        check_widths("conditioning_embedding_out_channels", &picture.widths)?;

        // The rest is a U-Net, whose up path is never built.
        if let Some(heads) = fields.remove("num_attention_heads") {
            fields.insert("attention_head_dim".into(), heads);
        }
        let levels = fields.get("block_out_channels").and_then(Value::as_array).map_or(4, Vec::len);
        let channels = fields.get("in_channels").cloned().unwrap_or(4.into());
        fields.insert("_class_name".into(), "UNet2DConditionModel".into());
        fields.insert("up_block_types".into(), vec!["UpBlock2D"; levels].into());
        fields.insert("reverse_transformer_layers_per_block".into(), 1.into());
        fields.insert("out_channels".into(), channels);
        fields.insert("sample_size".into(), 1.into());
        Ok(Self { network: UNetConfig::from_fields(fields)?, picture, weights })
    }

    /// Fails unless it was made for a U-Net like `base`'s, whose config it returns.
    pub fn check_fits(&self, base: &Bundle) -> Result<UNetConfig> {
        let manifest = base.manifest();
        let config_path = base.folder().join(CONFIG);
        manifest.check_whole()?;
        ensure!(manifest.text.is_some() && manifest.latent.is_some(), "only Stable Diffusion takes a ControlNet");
        ensure!(config_path.exists(), "the model came as ONNX graphs, which cannot take one; use its checkpoint");
        ensure!(manifest.denoiser_input(CONTROL).is_none(), "the model has a ControlNet already");
        let unet = UNetConfig::read(&config_path)?;
        let own = Interface::of(&self.network);
        let wanted = Interface::of(&unet);
        ensure!(
            own == wanted,
            "it is a ControlNet for {own}, but the model is {wanted}; use one that was made for that"
        );
        let factor = 1 << (self.picture.widths.len() - 1);
        ensure!(
            factor == manifest.factor(),
            "it scales its picture by 1/{factor}, which the model's autoencoder does not"
        );
        Ok(unet)
    }

    pub fn locate_weights(&self, checkpoint: &Checkpoint) -> Result<()> {
        let is_onnx = self.weights.locate(checkpoint)?;
        ensure!(!is_onnx, "it is an ONNX graph; use its checkpoint");
        Ok(())
    }

    /// Writes the control encoder, and `base`'s denoiser with the rest of the ControlNet in it.
    pub fn build(
        &self,
        checkpoint: &Checkpoint,
        base: &Bundle,
        writer: &BundleWriter,
        progress: &Progress,
    ) -> Result<Manifest> {
        let unet = self.check_fits(base)?;
        let Weights::Tensors(own) = self.weights.open(checkpoint)? else { bail!("it is an ONNX graph") };
        let graph = |named: NamedTensors, component: &str| -> Result<Graph> {
            Ok(Graph::new(WeightSource::checkpoint(named), writer.component(component)?, progress))
        };
        let mut manifest = base.manifest().clone();
        let of_picture = own.only(|name| name.starts_with(PICTURE_MODULE));
        manifest.set_component(self.build_encoder(graph(of_picture, CONTROL_ENCODER)?)?);

        // A variance head knows only the network that it was trained on.
        manifest.variance_heads.clear();
        let mut tensors =
            base.denoiser().weights()?.renamed(|name| (!name.starts_with("variance_head")).then(|| name.into()));
        for (name, tensor) in own.tensors.iter().filter(|(name, _)| !name.starts_with(PICTURE_MODULE)) {
            tensors.insert(format!("{PREFIX}.{name}"), tensor.clone());
        }
        manifest.set_component(self.build_denoiser(graph(NamedTensors { tensors, ..own }, DENOISER)?, &unet)?);
        Ok(manifest)
    }

    fn build_encoder(&self, mut graph: Graph) -> Result<WrittenComponent> {
        const COLOURS: usize = 3;
        let widths = &self.picture.widths;
        let mut root = graph.root();
        let mut builder = root.at(PICTURE_MODULE);
        // Its own pictures run from 0 to 1.
        let shifted = builder.with_scalar("Add", IMAGE, 1.0);
        let mut x = Activation::new(builder.with_scalar("Mul", &shifted, 0.5), COLOURS);
        if self.picture.channel_order == ChannelOrder::Bgr {
            let reversed = builder.ints(&[2, 1, 0]);
            x.value = builder.op("Gather", &[&x.value, &reversed], &[("axis", Int(1))]);
        }
        x = builder.at("conv_in").conv(&x, Conv2d::same(widths[0], 3))?;
        let convs = widths
            .windows(2)
            .flat_map(|pair| [Conv2d::same(pair[0], 3), Conv2d { stride: 2, ..Conv2d::same(pair[1], 3) }]);
        for (number, conv) in convs.enumerate() {
            x = builder.silu(&x);
            x = builder.at(format!("blocks.{number}")).conv(&x, conv)?;
        }
        x = builder.silu(&x);
        x = builder.at("conv_out").conv(&x, Conv2d::same(self.network.block_out_channels[0], 3))?;
        let inputs = vec![Port::like_image(IMAGE, COLOURS).of(Scope::Image)];
        graph.finish(Ports { inputs, outputs: vec![Port::like_sample(CONTROL, x.channels)] }, &[&x.value])
    }

    fn build_denoiser(&self, mut graph: Graph, config: &UNetConfig) -> Result<WrittenComponent> {
        let mut root = graph.root();
        let control = self.features(root.at(PREFIX))?;
        let unet = UNet::new(&mut root, config)?;
        let first = unet.first_layer(&mut root)?;
        let mut features = unet.encode(&mut root, first)?;
        let mut builder = root.at(PREFIX);
        let strength = builder.reshape(CONTROL_STRENGTH, &[-1, 1, 1, 1]);
        let mut steer = |module: String, own: &Activation, steered: &mut Activation| -> Result<()> {
            let mut builder = builder.at(module);
            let scaled = builder.conv(own, Conv2d::same(own.channels, 1))?;
            let scaled = scaled.with(builder.op("Mul", &[&scaled.value, &strength], &[]));
            *steered = builder.add(steered, &scaled);
            Ok(())
        };
        for (number, (own, steered)) in control.skips.iter().zip(&mut features.skips).enumerate() {
            steer(format!("controlnet_down_blocks.{number}"), own, steered)?;
        }
        steer("controlnet_mid_block".into(), &control.middle, &mut features.middle)?;
        let prediction = unet.decode(&mut root, features)?;

        let mut ports = unet::ports(config);
        ports.inputs.push(Port::like_sample(CONTROL, config.block_out_channels[0]).of(Scope::Request));
        ports.inputs.push(Port::floats(CONTROL_STRENGTH, Vec::new()).of(Scope::Request));
        graph.finish(ports, &[&prediction])
    }

    fn features(&self, mut builder: Builder) -> Result<Features> {
        let network = UNet::new(&mut builder, &self.network).context("cannot embed the time")?;
        let first = network.first_layer(&mut builder)?;
        let with_picture = builder.add(&first, &first.with(CONTROL.into()));
        network.encode(&mut builder, with_picture)
    }
}

/// All that a ControlNet must have in common with its U-Net.
#[derive(PartialEq)]
struct Interface {
    context_width: usize,
    channels: usize,
    widths: Vec<usize>,
    layers: Vec<usize>,
    pooled_width: Option<usize>,
}

impl Interface {
    fn of(config: &UNetConfig) -> Self {
        let conditional = config.conditional.as_ref();
        Self {
            context_width: conditional.map_or(0, |conditional| conditional.cross_attention_dim),
            channels: config.out_channels,
            widths: config.block_out_channels.clone(),
            layers: (0..config.block_out_channels.len()).map(|level| *config.layers_per_block.at(level)).collect(),
            pooled_width: conditional.and_then(|conditional| Some(conditional.added_embedding()?.pooled_width)),
        }
    }
}

impl std::fmt::Display for Interface {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { context_width, widths, layers, .. } = self;
        let kind = single_file::kind_of_context(*context_width, self.pooled_width.is_some());
        write!(
            formatter,
            "{kind} (a context of {context_width}, and levels of {widths:?} channels and {layers:?} layers)"
        )
    }
}
