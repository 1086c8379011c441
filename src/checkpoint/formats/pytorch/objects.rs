//! What a pickle describes, as plain records.
//!
//! A value refers to its parts by their index in [`Objects`]. So sharing one copies nothing, a cycle is harmless, and
//! no depth of nesting makes dropping them recurse.

use std::collections::HashMap;
use std::ops::Range;

use super::globals::{ElementType, Global};

/// A file of either form.
pub struct Saved<'a> {
    pub pickle: Pickle<'a>,
    /// Where each storage lies in the file, by its key.
    pub storages: HashMap<String, Range<usize>>,
}

pub struct Pickle<'a> {
    pub root: Value<'a>,
    pub objects: Objects<'a>,
}

#[derive(Clone, Copy)]
pub enum Value<'a> {
    /// One that is never needed, such as `None`, a float or a callback's state.
    Inert,
    Int(i64),
    /// The little-endian bytes of an integer that is wider than 64 bits.
    LongInt(&'a [u8]),
    Text(&'a str),
    Global(Global),
    /// A tuple or a list.
    Sequence(usize),
    /// Its container holds keys and values in turn.
    Dict(usize),
    /// A `torch.nn.Module`. Its container holds the dict of its attributes.
    Module(usize),
    Storage(usize),
    Tensor(usize),
}

#[derive(Default)]
pub struct Objects<'a> {
    pub containers: Vec<Vec<Value<'a>>>,
    pub storages: Vec<Storage<'a>>,
    pub tensors: Vec<Tensor<'a>>,
}

#[derive(Clone, Copy)]
pub struct Storage<'a> {
    pub key: &'a str,
    pub element: &'static ElementType,
    /// In values. In PyTorch's early versions, a storage could be a part of another.
    pub offset: usize,
}

pub enum Tensor<'a> {
    View(View<'a>),
    /// What kind it is, in words that follow "is".
    Unreadable(&'static str),
}

pub struct View<'a> {
    pub storage: Storage<'a>,
    pub element: &'static ElementType,
    /// In values, as the strides are.
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl<'a> Value<'a> {
    pub fn text(self) -> Option<&'a str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// An integer that is not negative.
    pub fn size(self) -> Option<usize> {
        if let Self::Int(number) = self { number.try_into().ok() } else { None }
    }

    pub fn element_type(self) -> Option<&'static ElementType> {
        if let Self::Global(Global::Element(element)) = self { Some(element) } else { None }
    }
}

impl<'a> Objects<'a> {
    /// Returns its index.
    pub fn add_container(&mut self, items: Vec<Value<'a>>) -> usize {
        self.containers.push(items);
        self.containers.len() - 1
    }

    pub fn sequence(&self, value: Value) -> Option<&[Value<'a>]> {
        if let Value::Sequence(index) = value { Some(&self.containers[index]) } else { None }
    }

    /// A dict's keys and values. Anything else has none.
    pub fn entries(&self, value: Value) -> &[[Value<'a>; 2]] {
        if let Value::Dict(index) = value { self.containers[index].as_chunks().0 } else { &[] }
    }
}
