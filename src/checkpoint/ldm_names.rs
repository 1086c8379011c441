//! The names that Stable Diffusion's original code gives its layers, which single files have, beside diffusers'.

use std::collections::{BTreeMap, BTreeSet};

/// Each pair is a module's original name, and then diffusers'.
type Renames = [(&'static str, &'static str)];

const OUTER_LAYERS: &Renames = &[
    ("time_embed.0", "time_embedding.linear_1"),
    ("time_embed.0.cond_proj", "time_embedding.cond_proj"),
    ("time_embed.cond_proj", "time_embedding.cond_proj"),
    ("time_embed.2", "time_embedding.linear_2"),
    ("label_emb.0.0", "add_embedding.linear_1"),
    ("label_emb.0.2", "add_embedding.linear_2"),
    ("input_blocks.0.0", "conv_in"),
    ("out.0", "conv_norm_out"),
    ("out.2", "conv_out"),
    ("middle_block_out.0", "controlnet_mid_block"),
];

const RESNET_LAYERS: &Renames = &[
    ("in_layers.0", "norm1"),
    ("in_layers.2", "conv1"),
    ("emb_layers.1", "time_emb_proj"),
    ("out_layers.0", "norm2"),
    ("out_layers.3", "conv2"),
    ("skip_connection", "conv_shortcut"),
];

fn renamed(table: &Renames, original: &str) -> Option<&'static str> {
    table.iter().find(|(known, _)| *known == original).map(|(_, name)| *name)
}

fn original(table: &Renames, name: &str) -> Option<&'static str> {
    table.iter().find(|(_, known)| *known == name).map(|(original, _)| *original)
}

/// A tensor's key without its last part, which is `weight` or `bias`.
fn module_of(key: &str) -> &str {
    key.rsplit_once('.').map_or("", |(module, _)| module)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Path {
    Down,
    Middle,
    Up,
}

/// The original U-Net numbers its blocks straight through each path, and the members of each block in turn.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Member {
    path: Path,
    block: usize,
    number: usize,
}

/// A module within a [`Member`].
struct Placed<'a> {
    member: Member,
    layer: &'a str,
}

impl<'a> Placed<'a> {
    fn parse(module: &'a str) -> Option<Self> {
        let (path, rest) = module.split_once('.')?;
        let path = match path {
            "input_blocks" => Path::Down,
            "middle_block" => Path::Middle,
            "output_blocks" => Path::Up,
            _ => return None,
        };
        let (block, rest) = if path == Path::Middle { ("0", rest) } else { rest.split_once('.')? };
        let (number, layer) = rest.split_once('.')?;
        Some(Self { member: Member { path, block: block.parse().ok()?, number: number.parse().ok()? }, layer })
    }

    /// diffusers' list for members of this kind.
    fn list(&self) -> &'static str {
        match self.layer {
            "op" => "downsamplers",
            "conv" => "upsamplers",
            layer if renamed(RESNET_LAYERS, layer).is_some() => "resnets",
            _ => "attentions",
        }
    }
}

/// Renames the keys of one U-Net or ControlNet. diffusers numbers blocks by level, so a name depends on all the keys.
pub struct UNetNames {
    members: BTreeMap<Member, String>,
}

impl UNetNames {
    /// A level ends with its resampler. The numbers of the blocks only give the order, since the files of pruned
    /// networks leave gaps in them.
    pub fn new<'a>(keys: impl Iterator<Item = &'a str>) -> Self {
        let lists: BTreeMap<Member, &str> =
            keys.filter_map(|key| Placed::parse(module_of(key))).map(|placed| (placed.member, placed.list())).collect();
        let mut members = BTreeMap::new();
        let mut levels: BTreeMap<Path, usize> = BTreeMap::new();
        let mut counts: BTreeMap<String, usize> = BTreeMap::new();
        for (member, list) in lists {
            let level = levels.entry(member.path).or_default();
            let whole_list = match member.path {
                Path::Down => format!("down_blocks.{level}.{list}"),
                Path::Middle => format!("mid_block.{list}"),
                Path::Up => format!("up_blocks.{level}.{list}"),
            };
            let count = counts.entry(whole_list.clone()).or_default();
            members.insert(member, format!("{whole_list}.{count}"));
            *count += 1;
            if list.ends_with("samplers") {
                *level += 1;
            }
        }
        Self { members }
    }

    /// A key that the original code does not have stays as it is.
    pub fn translate(&self, key: &str) -> String {
        let module = module_of(key);
        self.module(module).map_or(key.into(), |name| name + &key[module.len()..])
    }

    fn module(&self, module: &str) -> Option<String> {
        if let Some(name) = renamed(OUTER_LAYERS, module) {
            return Some(name.into());
        }
        if let Some(name) = control_layer(module) {
            return Some(name);
        }
        let Placed { member, layer } = Placed::parse(module)?;
        let layer = if layer == "op" { "conv" } else { renamed(RESNET_LAYERS, layer).unwrap_or(layer) };
        Some(format!("{}.{layer}", self.members.get(&member)?))
    }
}

/// The layers that a ControlNet has and a U-Net lacks.
fn control_layer(module: &str) -> Option<String> {
    /// The activations between the convolutions are numbered too.
    const LAST_HINT_LAYER: usize = 14;
    if let Some(number) = module.strip_prefix("zero_convs.") {
        return Some(format!("controlnet_down_blocks.{}", number.strip_suffix(".0")?));
    }
    Some(match module.strip_prefix("input_hint_block.")?.parse().ok()? {
        0 => "controlnet_cond_embedding.conv_in".into(),
        LAST_HINT_LAYER => "controlnet_cond_embedding.conv_out".into(),
        number => format!("controlnet_cond_embedding.blocks.{}", (number - 1) / 2),
    })
}

/// diffusers' name of each of a U-Net's modules, by its original name. `tensors` have diffusers' names.
pub fn unet_layers<'a>(tensors: impl Iterator<Item = &'a str>) -> BTreeMap<String, String> {
    let modules: BTreeSet<&str> = tensors.map(module_of).collect();
    let has = |module: String| modules.contains(module.as_str());
    let resnets = (0..).take_while(|number| has(format!("down_blocks.0.resnets.{number}.conv1"))).count();
    // Pruned networks keep the numbers that their blocks had in the whole one.
    let blocks_in_a_level = resnets.max(2) + 1;
    let original_of = |module: &str| {
        if let Some(name) = original(OUTER_LAYERS, module) {
            return Some(name.to_owned());
        }
        let (path, rest) = module.split_once('.')?;
        let (level, rest) = if path == "mid_block" { ("0", rest) } else { rest.split_once('.')? };
        let (list, rest) = rest.split_once('.')?;
        let (number, layer) = rest.split_once('.')?;
        let first = blocks_in_a_level.checked_mul(level.parse::<u16>().ok()?.into())?;
        let number = usize::from(number.parse::<u16>().ok()?);
        let member = usize::from(list == "attentions");
        let layer = original(RESNET_LAYERS, layer).filter(|_| list == "resnets").unwrap_or(layer);
        Some(match (path, list) {
            ("mid_block", _) => format!("middle_block.{}.{layer}", 2 * number + member),
            ("down_blocks", "downsamplers") => format!("input_blocks.{}.0.op", first + blocks_in_a_level),
            ("down_blocks", _) => format!("input_blocks.{}.{member}.{layer}", first + number + 1),
            ("up_blocks", "upsamplers") => {
                let member = if has(format!("up_blocks.{level}.attentions.0.proj_in")) { 2 } else { 1 };
                format!("output_blocks.{}.{member}.conv", first + blocks_in_a_level - 1)
            }
            ("up_blocks", _) => format!("output_blocks.{}.{member}.{layer}", first + number),
            _ => return None,
        })
    };
    modules.iter().filter_map(|&module| Some((original_of(module)?, module.to_owned()))).collect()
}

/// Renames a key of an autoencoder with this many levels. The original decoder counts them from its output.
pub fn autoencoder_key(key: &str, levels: usize) -> String {
    let parts: Vec<&str> = key.split('.').collect();
    let from_input =
        |level: &str| level.parse().ok().and_then(|level: usize| levels.checked_sub(level)?.checked_sub(1));
    let resnet_layer = |layer: &str| if layer == "nin_shortcut" { "conv_shortcut".into() } else { layer.to_owned() };
    let renamed = || {
        let [half, inner @ .., tensor] = &parts[..] else { return None };
        let inner = match *inner {
            ["norm_out"] => "conv_norm_out".into(),
            ["down", level, "block", number, layer] => {
                format!("down_blocks.{level}.resnets.{number}.{}", resnet_layer(layer))
            }
            ["up", level, "block", number, layer] => {
                format!("up_blocks.{}.resnets.{number}.{}", from_input(level)?, resnet_layer(layer))
            }
            ["down", level, "downsample", "conv"] => format!("down_blocks.{level}.downsamplers.0.conv"),
            ["up", level, "upsample", "conv"] => format!("up_blocks.{}.upsamplers.0.conv", from_input(level)?),
            ["mid", "block_1", layer] => format!("mid_block.resnets.0.{layer}"),
            ["mid", "block_2", layer] => format!("mid_block.resnets.1.{layer}"),
            ["mid", "attn_1", layer] => {
                let layers =
                    [("norm", "group_norm"), ("q", "to_q"), ("k", "to_k"), ("v", "to_v"), ("proj_out", "to_out.0")];
                format!("mid_block.attentions.0.{}", renamed(&layers, layer).unwrap_or(layer))
            }
            _ => return None,
        };
        Some(format!("{half}.{inner}.{tensor}"))
    };
    renamed().unwrap_or_else(|| key.into())
}

/// Renames a key of OpenCLIP's text encoder to transformers'. Attention's three projections stay one, as `in_proj`.
pub fn open_clip_key(key: &str) -> String {
    const LAYERS: &Renames = &[
        ("ln_1", "layer_norm1"),
        ("ln_2", "layer_norm2"),
        ("attn.out_proj", "self_attn.out_proj"),
        ("mlp.c_fc", "mlp.fc1"),
        ("mlp.c_proj", "mlp.fc2"),
    ];
    let in_block = || {
        let (number, rest) = key.strip_prefix("transformer.resblocks.")?.split_once('.')?;
        let rest = match rest.strip_prefix("attn.in_proj_") {
            Some(tensor) => format!("self_attn.in_proj.{tensor}"),
            None => format!("{}{}", renamed(LAYERS, module_of(rest))?, &rest[module_of(rest).len()..]),
        };
        Some(format!("encoder.layers.{number}.{rest}"))
    };
    match key {
        "positional_embedding" => "embeddings.position_embedding.weight".into(),
        "token_embedding.weight" => "embeddings.token_embedding.weight".into(),
        "ln_final.weight" => "final_layer_norm.weight".into(),
        "ln_final.bias" => "final_layer_norm.bias".into(),
        _ => in_block().unwrap_or_else(|| key.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two levels with one layer each, whose second has attention, under the numbers of a whole network.
    const PRUNED: [(&str, &str); 10] = [
        ("input_blocks.0.0", "conv_in"),
        ("input_blocks.1.0.in_layers.2", "down_blocks.0.resnets.0.conv1"),
        ("input_blocks.3.0.op", "down_blocks.0.downsamplers.0.conv"),
        ("input_blocks.4.0.emb_layers.1", "down_blocks.1.resnets.0.time_emb_proj"),
        ("input_blocks.4.1.proj_in", "down_blocks.1.attentions.0.proj_in"),
        ("middle_block.0.out_layers.3", "mid_block.resnets.0.conv2"),
        ("output_blocks.0.0.skip_connection", "up_blocks.0.resnets.0.conv_shortcut"),
        ("output_blocks.0.1.proj_in", "up_blocks.0.attentions.0.proj_in"),
        ("output_blocks.2.2.conv", "up_blocks.0.upsamplers.0.conv"),
        ("output_blocks.3.0.in_layers.0", "up_blocks.1.resnets.0.norm1"),
    ];

    #[test]
    fn a_pruned_network_is_renamed_both_ways() {
        let keys = PRUNED.map(|(original, _)| format!("{original}.weight"));
        let names = UNetNames::new(keys.iter().map(String::as_str));
        let tensors = keys.each_ref().map(|key| names.translate(key));
        assert_eq!(tensors, PRUNED.map(|(_, name)| format!("{name}.weight")));
        let expected = PRUNED.map(|(original, name)| (original.to_owned(), name.to_owned()));
        assert_eq!(unet_layers(tensors.iter().map(String::as_str)), expected.into());
    }
}
