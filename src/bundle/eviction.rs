//! Keeps the cache within its limit. It never takes what is in use, a tuned table, or a model whose source is missing.

use anyhow::{Context, Result};

use super::inventory::{self, Item, Kind, Source};
use super::{cache, derived};

const LIMIT_VARIABLE: &str = "FEWSTEP_CACHE_LIMIT";
/// Room for half a dozen models of SDXL's size.
const LARGEST_USUAL_LIMIT: u64 = 50_000_000_000;

/// The limit that the environment sets, if any.
pub fn stated_limit() -> Result<Option<u64>> {
    let Some(text) = std::env::var_os(LIMIT_VARIABLE).filter(|text| !text.is_empty()) else { return Ok(None) };
    let limit = parse_size::parse_size(text.as_encoded_bytes()).ok();
    limit.map(Some).with_context(|| format!("{LIMIT_VARIABLE} is {text:?}, but must be a size such as 20G or 500M"))
}

/// The bytes that a cache with these items may take. By default it leaves as much of the disk free as it takes.
pub fn limit(items: &[Item]) -> Result<u64> {
    if let Some(limit) = stated_limit()? {
        return Ok(limit);
    }
    let folder = cache::folder()?;
    let free = folder.ancestors().find_map(|folder| fs4::available_space(folder).ok()).unwrap_or(u64::MAX);
    Ok((total_bytes(items).saturating_add(free) / 2).min(LARGEST_USUAL_LIMIT))
}

pub fn total_bytes(items: &[Item]) -> u64 {
    items.iter().map(|item| item.bytes).sum()
}

/// Removes what changed sources have orphaned, and then the least recently used until `incoming` more bytes fit. What is
/// made from the weights with the `needed` hash counts as in use. A failure leaves the cache larger, and nothing worse.
pub fn make_room(incoming: u64, needed: Option<&str>) {
    let Ok(mut items) = inventory::take() else { return };
    let limit = limit(&items).unwrap_or(u64::MAX);
    let mut total = total_bytes(&items).saturating_add(incoming);
    let is_needed = |item: &Item| needed.is_some_and(|hash| item.tags == [derived::tag(hash)]);
    items.retain(|item| {
        item.kind != Kind::Table && item.source != Source::Missing && !item.is_in_use && !is_needed(item)
    });
    items.sort_by_key(|item| (item.source, item.last_used));
    for item in items {
        if (item.source == Source::Changed || total > limit) && item.remove().is_ok() {
            total -= item.bytes;
        }
    }
}
