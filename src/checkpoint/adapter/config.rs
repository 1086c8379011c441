//! PEFT's settings of an adapter, which decide the scale of each layer's change.
//!
//! PEFT keeps them in `adapter_config.json` beside the tensors, and diffusers in the file's metadata.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::checkpoint::config::require_usual;
use crate::files;

#[derive(Deserialize)]
#[serde(default)]
pub struct AdapterConfig {
    r: usize,
    /// LoHa and LoKr have the shorter name.
    #[serde(alias = "alpha")]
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
        for name in ["lora_alpha", "alpha"] {
            ensure!(fields.get(name).is_none_or(Value::is_number), "{name} is not a number");
        }
        fields.retain(|_, value| !value.is_null());
        if let Some(method) = fields.get("peft_type") {
            let is_known = matches!(method.as_str(), Some("LORA" | "LOHA" | "LOKR"));
            ensure!(is_known, "peft_type is {method}, and only LORA, LOHA and LOKR are supported");
        }
        require_usual(&fields, &json!({"lora_bias": false}))?;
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

    /// What multiplies a layer's change. A LoKr whose two parts are both whole shows no `rank`, but PEFT scales it by
    /// the one in the settings all the same.
    pub fn scale(&self, layer: &str, rank: Option<usize>) -> Result<f32> {
        let rank = rank.or(for_layer(&self.rank_pattern, layer)).unwrap_or(self.r);
        ensure!(
            rank == self.r || self.rank_pattern.values().any(|&other| other == rank),
            "its settings have r = {}, but `{layer}` has the rank {rank}; check that the two belong together",
            self.r
        );
        let alpha = for_layer(&self.alpha_pattern, layer).unwrap_or(self.lora_alpha);
        let divisor = if self.use_rslora { (rank as f64).sqrt() } else { rank as f64 };
        Ok((alpha / divisor) as f32)
    }
}

/// The value of the first pattern that is the layer's last modules, or with `^` its whole name.
fn for_layer<T: Copy>(patterns: &BTreeMap<String, T>, layer: &str) -> Option<T> {
    let matches = |pattern: &str| match pattern.strip_prefix('^') {
        Some(whole) => layer == whole,
        None => layer.strip_suffix(pattern).is_some_and(|before| before.is_empty() || before.ends_with('.')),
    };
    patterns.iter().find(|(pattern, _)| matches(pattern)).map(|(_, &value)| value)
}
