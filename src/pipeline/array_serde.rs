//! An optional array as its `shape` and its row-major `values`, for `#[serde(with)]`.

use ndarray::{Array, Dimension};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Flat<T> {
    shape: Vec<usize>,
    values: Vec<T>,
}

pub fn serialize<T: Serialize, D: Dimension, S: Serializer>(
    array: &Option<Array<T, D>>,
    to: S,
) -> Result<S::Ok, S::Error> {
    array.as_ref().map(|array| Flat { shape: array.shape().into(), values: array.iter().collect() }).serialize(to)
}

pub fn deserialize<'de, T: Deserialize<'de>, D: Dimension, From: Deserializer<'de>>(
    from: From,
) -> Result<Option<Array<T, D>>, From::Error> {
    let Some(Flat { shape, values }) = Option::deserialize(from)? else { return Ok(None) };
    let count = values.len();
    let array = Array::from_shape_vec(shape.clone(), values).and_then(Array::into_dimensionality);
    let axes = D::NDIM.unwrap_or(shape.len());
    array
        .map(Some)
        .map_err(|_| Error::custom(format!("the shape {shape:?} must have {axes} axes that hold the {count} values")))
}
