//! Where a backward kernel writes its result.

/// A gradient that a kernel writes.
pub struct GradientTarget<'a> {
    pub values: &'a mut [f32],
    /// Whether to add to the values, because they already hold the gradient from the map's other consumers.
    pub accumulate: bool,
}
