//! Networks in a file that has no config. Their tensors get diffusers' names, and their configs follow from the shapes.

mod autoencoder;
mod contents;
mod network;
mod text_encoder;
mod unet;

pub use autoencoder::autoencoder;
pub use contents::{kind_of_context, misplaced};
pub use network::Network;
pub use text_encoder::text_encoder;
pub use unet::{UNET_PREFIX, control_net, unet};
