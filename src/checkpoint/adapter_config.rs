//! PEFT's settings of an adapter, which decide the scale of each layer's change.
//!
//! PEFT keeps them in `adapter_config.json` beside the tensors, and diffusers in the file's metadata.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::config::require_usual;
use crate::files;

#[derive(Deserialize)]
#[serde(default)]
pub struct AdapterConfig {
    r: usize,
    lora_alpha: f64,
    use_rslora: bool,
    /// Other ranks and alphas, for the layers whose names end in these.
    rank_pattern: BTreeMap<String, usize>,
    alpha_pattern: BTreeMap<String, f64>,
}

impl Default for AdapterConfig {
    fn default() -> Self {
        Self { r: 8, lora_alpha: 8.0, use_rslora: false, rank_pattern: BTreeMap::new(), alpha_pattern: BTreeMap::new() }
    }
}

impl AdapterConfig {
    pub fn parse(mut fields: Map<String, Value>) -> Result<Self> {
        ensure!(fields.get("lora_alpha").is_none_or(Value::is_number), "lora_alpha is not a number");
        fields.retain(|_, value| !value.is_null());
        require_usual(&fields, &json!({"peft_type": "LORA", "use_dora": false, "lora_bias": false}))?;
        // These change the model's own weights as well, so the factors alone are not the adapter.
        let start = fields.get("init_lora_weights").and_then(Value::as_str).unwrap_or_default();
        ensure!(
            !["pissa", "olora", "corda", "loftq"].iter().any(|method| start.starts_with(method)),
            "init_lora_weights is {start}; have PEFT convert it to a plain LoRA"
        );
        let config: Self = files::parse(fields)?;
        let is_plain = |letter: char| letter.is_alphanumeric() || "._".contains(letter);
        for pattern in config.alpha_pattern.keys() {
            ensure!(
                pattern.trim_start_matches('^').chars().all(is_plain),
                "alpha_pattern has the regular expression `{pattern}`; name the layers in full"
            );
        }
        Ok(config)
    }

    /// What multiplies the product of a layer's two factors.
    pub fn scale(&self, layer: &str, rank: usize) -> Result<f32> {
        ensure!(
            rank == self.r || self.rank_pattern.values().any(|&other| other == rank),
            "its settings have r = {}, but `{layer}` has the rank {rank}; check that the two belong together",
            self.r
        );
        let matches = |pattern: &str| match pattern.strip_prefix('^') {
            Some(whole) => layer == whole,
            None => layer.strip_suffix(pattern).is_some_and(|before| before.is_empty() || before.ends_with('.')),
        };
        let own_alpha = self.alpha_pattern.iter().find(|(pattern, _)| matches(pattern));
        let alpha = own_alpha.map_or(self.lora_alpha, |(_, &alpha)| alpha);
        let divisor = if self.use_rslora { (rank as f64).sqrt() } else { rank as f64 };
        Ok((alpha / divisor) as f32)
    }
}
