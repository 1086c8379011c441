//! From the keys in a file to the names that our graphs give their weights, which are diffusers' present ones.

/// The library whose conventions a file's keys follow.
#[derive(Clone, Copy)]
pub enum KeyNames {
    Diffusers,
    Transformers,
}

impl KeyNames {
    /// A key is a path of modules, and only whole ones in known places are renamed.
    pub fn translate(self, key: &str) -> String {
        match self {
            Self::Transformers => key.strip_prefix("text_model.").unwrap_or(key).into(),
            Self::Diffusers => {
                let mut path: Vec<&str> = key.split('.').collect();
                match &mut path[..] {
                    [.., "attentions", _, layer, _] => *layer = attention_layer(layer),
                    [.., "downsamplers" | "upsamplers", _, layer @ "Conv2d_0", _] => *layer = "conv",
                    ["time_proj", tensor @ "W"] => *tensor = "weight",
                    _ => {}
                }
                path.join(".")
            }
        }
    }
}

fn attention_layer(name: &str) -> &str {
    match name {
        "query" => "to_q",
        "key" => "to_k",
        "value" => "to_v",
        "proj_attn" => "to_out.0",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::KeyNames::{Diffusers, Transformers};

    #[test]
    fn old_keys_are_renamed_and_look_alikes_are_not() {
        assert_eq!(
            Diffusers.translate("mid_block.attentions.0.proj_attn.bias"),
            "mid_block.attentions.0.to_out.0.bias"
        );
        assert_eq!(Diffusers.translate("a.downsamplers.0.Conv2d_0.weight"), "a.downsamplers.0.conv.weight");
        assert_eq!(Diffusers.translate("time_proj.W"), "time_proj.weight");
        assert_eq!(Transformers.translate("text_model.final_layer_norm.bias"), "final_layer_norm.bias");
        for key in ["memory.key.weight", "time_proj.Wide", "attentions.0.value.inner.weight", "text_model.bias"] {
            assert_eq!(Diffusers.translate(key), key);
        }
        assert_eq!(Transformers.translate("context_model.bias"), "context_model.bias");
    }
}
