mod network;
mod snapshot;
mod support;
