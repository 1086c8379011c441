//! The values of options that may be of either of two kinds.

use std::num::IntErrorKind;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, anyhow};
use fewstep::picture::Palette;

#[derive(Clone, Copy, PartialEq)]
pub enum Seed {
    Fixed(u64),
    Random,
}

impl Seed {
    /// A random seed has 32 bits, since no more of a seed count.
    pub fn choose(self) -> Result<u64> {
        match self {
            Self::Fixed(seed) => Ok(seed),
            Self::Random => getrandom::u32()
                .map(u64::from)
                .map_err(|error| anyhow!("the system gives no random number ({error}); give --seed one from 0 up")),
        }
    }
}

impl FromStr for Seed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "-1" {
            return Ok(Self::Random);
        }
        text.parse().map(Self::Fixed).map_err(|error| match error.kind() {
            IntErrorKind::PosOverflow => "a seed has at most 64 bits",
            _ => "a seed is a whole number from 0 up, or -1 for a random one",
        })
    }
}

impl std::fmt::Display for Seed {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Fixed(seed) => seed.fmt(formatter),
            Self::Random => formatter.write_str("-1"),
        }
    }
}

/// The value of `--palette`.
#[derive(Clone)]
pub enum PaletteColours {
    Count(usize),
    Picture(PathBuf),
}

impl PaletteColours {
    /// A number is a count, even if a file has that name.
    pub fn parse(argument: PathBuf) -> Self {
        argument.to_str().and_then(|text| text.parse().ok()).map_or(Self::Picture(argument.clone()), Self::Count)
    }

    pub fn open(&self) -> Result<Palette> {
        match self {
            Self::Count(count) => Palette::adaptive(*count),
            Self::Picture(path) => Palette::open(path).map_err(|error| error.context("cannot use --palette")),
        }
    }
}
