//! Scaled dot-product attention as ONNX nodes. The queries are scaled, and not the scores, which keeps those within
//! fp16's range.

use anyhow::{Result, ensure};

use super::builder::{Builder, Value};
use super::layers::Activation;
use crate::bundle::onnx::Attribute::Int;

pub struct Qkv {
    pub query: Activation,
    pub key: Activation,
    pub value: Activation,
}

impl Builder<'_> {
    /// Between the pixels of three images of one shape.
    pub fn attend_pixels(&mut self, qkv: &Qkv, head_size: usize) -> Activation {
        let by_head = [0, (qkv.query.channels / head_size) as i64, head_size as i64, -1];
        let scaled = self.with_scalar("Mul", &qkv.query.value, 1.0 / (head_size as f32).sqrt());
        let queries = self.reshape(&scaled, &by_head);
        let keys = self.reshape(&qkv.key.value, &by_head);
        let values = self.reshape(&qkv.value.value, &by_head);
        let queries = self.transpose(&queries, &[0, 1, 3, 2]);
        let values = self.transpose(&values, &[0, 1, 3, 2]);
        let scores = self.op("MatMul", &[&queries, &keys], &[]);
        let mixed = self.mix(&scores, &values);
        let mixed = self.transpose(&mixed, &[0, 1, 3, 2]);
        qkv.query.with(self.reshape_like(&mixed, &qkv.query.value))
    }

    /// Between `[batch, tokens, channels]` values. `mask` is added to the scores.
    pub fn attend_tokens(&mut self, qkv: &Qkv, heads: usize, mask: Option<&str>) -> Result<Activation> {
        let channels = qkv.query.channels;
        ensure!(
            heads > 0 && channels.is_multiple_of(heads),
            "{heads} attention heads do not divide {channels} channels"
        );
        let scaled = self.with_scalar("Mul", &qkv.query.value, (heads as f32 / channels as f32).sqrt());
        let mut split_heads = |input: &str, order: &[i64]| {
            let by_head = self.reshape(input, &[0, 0, heads as i64, (channels / heads) as i64]);
            self.transpose(&by_head, order)
        };
        let queries = split_heads(&scaled, &[0, 2, 1, 3]);
        let keys = split_heads(&qkv.key.value, &[0, 2, 3, 1]);
        let values = split_heads(&qkv.value.value, &[0, 2, 1, 3]);
        let mut scores = self.op("MatMul", &[&queries, &keys], &[]);
        if let Some(mask) = mask {
            scores = self.op("Add", &[&scores, mask], &[]);
        }
        let mixed = self.mix(&scores, &values);
        let mixed = self.transpose(&mixed, &[0, 2, 1, 3]);
        Ok(qkv.query.with(self.reshape(&mixed, &[0, 0, channels as i64])))
    }

    fn mix(&mut self, scores: &str, values: &str) -> Value {
        let weights = self.op("Softmax", &[scores], &[("axis", Int(-1))]);
        self.op("MatMul", &[&weights, values], &[])
    }
}
