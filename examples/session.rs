//! Serves requests that arrive as JSON, each at its own size, from one session:
//! `cargo run --release --example session -- MODEL`.

use fewstep::{InvalidRequest, LoadOptions, Model, Request};

const REQUESTS: [&str; 3] =
    [r#"{"steps": 4}"#, r#"{"steps": 0}"#, r#"{"steps": 4, "sampler": "euler-a", "width": 64, "height": 32}"#];

fn main() -> anyhow::Result<()> {
    let model = Model::load(std::env::args().nth(1).unwrap_or(fewstep::DEFAULT_MODEL.into()), LoadOptions::default())?;
    let mut session = model.session()?;
    for text in REQUESTS {
        let request: Request = serde_json::from_str(text)?;
        match session.generate(&request) {
            Ok(images) => println!("{text}: made {:?}", images.shape()),
            Err(error) if error.is::<InvalidRequest>() => println!("{text}: refused, because {error}"),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
