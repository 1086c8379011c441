//! The networks and layouts that several families use. Each is described here, once.

pub mod autoencoder;
mod autoencoder_config;
mod autoencoder_graph;
mod blocks;
pub mod clip;
pub mod conditional_config;
pub mod control_net;
pub mod diffusers_writer;
pub mod single_file;
mod spatial_transformer;
pub mod time_embedding;
mod tiny_autoencoder;
pub mod unet;
pub mod unet_config;
pub mod unet_pipeline;
pub mod weights_file;
