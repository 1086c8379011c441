//! Finds the tensors among a pickle's objects, and gives each a dotted key.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::objects::{Objects, Pickle, Tensor, Value};
use crate::checkpoint::formats::header::{LONGEST_KEY, MOST_TENSORS, damaged, printable};

/// This also ends a dict that holds itself.
const DEEPEST: usize = 32;
/// A dict may be held many times over, so a few hundred bytes can describe billions of entries.
const MOST_VISITS: usize = 1 << 20;
/// The attributes in which a module keeps its tensors and its children. `state_dict()` leaves them out of its keys.
const MODULE_CONTENTS: [&str; 3] = ["_parameters", "_buffers", "_modules"];

/// A tensor that is in no dict has the empty key.
pub fn flatten<'a>(pickle: &'a Pickle) -> Result<BTreeMap<String, &'a Tensor<'a>>> {
    let objects = &pickle.objects;
    // Lightning keeps the weights under this key, beside the optimiser's tensors. Some merging tools leave an empty one.
    let wrapped = objects.entries(pickle.root).iter().find_map(|&[key, value]| {
        (key.text() == Some("state_dict") && !objects.entries(value).is_empty()).then_some(value)
    });
    let mut walk = Walk { objects, tensors: BTreeMap::new(), visits: 0 };
    walk.visit("", wrapped.unwrap_or(pickle.root), 0)?;
    Ok(walk.tensors)
}

struct Walk<'a> {
    objects: &'a Objects<'a>,
    tensors: BTreeMap<String, &'a Tensor<'a>>,
    visits: usize,
}

impl<'a> Walk<'a> {
    fn visit(&mut self, path: &str, value: Value, depth: usize) -> Result<()> {
        ensure!(depth <= DEEPEST, damaged(format_args!("its dicts are nested more than {DEEPEST} deep")));
        match value {
            Value::Tensor(index) => self.add(path, &self.objects.tensors[index])?,
            Value::Module(index) => {
                let Some(&attributes) = self.objects.containers[index].first() else { return Ok(()) };
                for &[key, contents] in self.entries(attributes)? {
                    if key.text().is_some_and(|key| MODULE_CONTENTS.contains(&key)) {
                        self.visit(path, contents, depth + 1)?;
                    }
                }
            }
            _ => {
                for &[key, inner] in self.entries(value)? {
                    if matches!(inner, Value::Tensor(_) | Value::Dict(_) | Value::Module(_))
                        && let Some(inner_path) = join(path, key)?
                    {
                        self.visit(&inner_path, inner, depth + 1)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// A dict's entries, which count as visited.
    fn entries(&mut self, dict: Value) -> Result<&'a [[Value<'a>; 2]]> {
        let entries = self.objects.entries(dict);
        self.visits += entries.len();
        ensure!(self.visits <= MOST_VISITS, damaged(format_args!("its dicts have more than {MOST_VISITS} entries")));
        Ok(entries)
    }

    fn add(&mut self, key: &str, tensor: &'a Tensor<'a>) -> Result<()> {
        let is_new = self.tensors.insert(key.into(), tensor).is_none();
        ensure!(is_new, damaged(format_args!("it has two tensors called `{}`", printable(key))));
        ensure!(self.tensors.len() <= MOST_TENSORS, damaged(format_args!("it has more than {MOST_TENSORS} tensors")));
        Ok(())
    }
}

/// The path of a dict's entry. One whose key is neither a string nor a number has none.
fn join(path: &str, key: Value) -> Result<Option<String>> {
    let separator = if path.is_empty() { "" } else { "." };
    let joined = match key {
        Value::Text(text) => format!("{path}{separator}{text}"),
        Value::Int(number) => format!("{path}{separator}{number}"),
        _ => return Ok(None),
    };
    ensure!(joined.len() <= LONGEST_KEY, damaged(format_args!("it has a key of more than {LONGEST_KEY} bytes")));
    Ok(Some(joined))
}
