//! `fewstep cache`.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use fewstep::cache::{self, CachedModel};
use indicatif::{DecimalBytes, HumanDuration};

use crate::terminal::Results;

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  fewstep cache list
  fewstep cache clean                 all that can be made again
  fewstep cache clean sd-turbo        one model, even if its checkpoint is gone

FEWSTEP_CACHE_LIMIT, such as 20G, is the size past which the least recently used files are evicted.")]
pub enum Arguments {
    /// Show what belongs to which model
    List,
    /// Remove packs and exported graphs; downloads stay in the hub's cache
    Clean {
        /// Models, as they are listed [default: all whose checkpoints are still there]
        models: Vec<PathBuf>,
        /// Also remove their tuned tables, which only `fewstep tune` makes again
        #[arg(long)]
        tables: bool,
    },
}

pub fn run(arguments: Arguments, out: Results) -> Result<()> {
    let Arguments::Clean { models, tables } = arguments else {
        let listing = cache::list()?;
        let lines: String = listing.models.iter().map(line).collect();
        let total = DecimalBytes(listing.bytes).to_string();
        return out.print(format!("{lines}{total:>10}  in all, of at most {}", DecimalBytes(listing.limit)), listing);
    };
    let cleaned = cache::clean(&models, tables)?;
    let kept = if cleaned.in_use > 0 {
        format!(", and kept {} that is in use", DecimalBytes(cleaned.in_use))
    } else {
        String::new()
    };
    out.print(format!("freed {}{kept}", DecimalBytes(cleaned.freed)), cleaned)
}

fn line(model: &CachedModel) -> String {
    let age = (SystemTime::UNIX_EPOCH + Duration::from_secs(model.last_used)).elapsed().unwrap_or_default();
    let mut remarks = vec![if model.is_in_use { "in use".into() } else { format!("used {} ago", HumanDuration(age)) }];
    if model.tables > 0 {
        remarks.push(format!("tuned tables: {}", model.tables));
    }
    if model.is_source_missing {
        remarks.push("its checkpoint is missing".into());
    }
    let name = model.name.replace(char::is_control, "\u{fffd}");
    format!("{:>10}  {name} ({})\n", DecimalBytes(model.bytes).to_string(), remarks.join("; "))
}
