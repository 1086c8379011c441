//! Makes four images: `cargo run --release --example generate -- MODEL OUT.png`.

use fewstep::{LoadOptions, Model, Request};

fn main() -> anyhow::Result<()> {
    let argument = |number: usize, usual: &str| std::env::args().nth(number).unwrap_or(usual.into());
    let model = Model::load(argument(1, fewstep::DEFAULT_MODEL), LoadOptions::default())?;
    let images = model.generate(&Request { count: 4, seed: 7, ..Request::default() })?;
    fewstep::save_png(images.view(), argument(2, "four.png"))
}
