//! The records that stand for the results of a pickle's calls. Each function gives `None` if the arguments are not
//! those that PyTorch writes.

use super::globals::{ElementType, Global};
use super::objects::{Objects, Storage, Tensor, Value, View};
use crate::checkpoint::formats::header::{LONGEST_KEY, MOST_AXES};

pub fn call<'a>(objects: &mut Objects<'a>, callable: Value<'a>, arguments: Value<'a>) -> Option<Value<'a>> {
    let Value::Global(global) = callable else { return None };
    let listed = objects.sequence(arguments)?;
    match global {
        Global::OrderedDict => {
            let pairs = listed.first().copied();
            ordered_dict(objects, pairs)
        }
        Global::Size | Global::Wrap => listed.first().copied(),
        Global::Container => Some(Value::Module(objects.add_container(Vec::new()))),
        Global::RebuildTensor => {
            let tensor = tensor(objects, listed, None, listed.get(6))?;
            Some(add_tensor(objects, tensor))
        }
        Global::RebuildTensorWithType => {
            let tensor = tensor(objects, listed, Some(listed.get(6)?.element_type()?), listed.get(7))?;
            Some(add_tensor(objects, tensor))
        }
        Global::RebuildFromType => match *listed {
            // Its arguments could hold themselves, and so recurse for ever.
            [Value::Global(Global::RebuildFromType), ..] => None,
            [rebuild, _class, arguments, _attributes] => call(objects, rebuild, arguments),
            _ => None,
        },
        Global::RebuildUnreadable(kind) => Some(add_tensor(objects, Tensor::Unreadable(kind))),
        Global::Element(_) => None,
        Global::Inert => Some(Value::Inert),
    }
}

/// What a persistent id stands for. PyTorch gives one to each storage, and in the legacy form to each module's class.
pub fn load_persistent<'a>(objects: &mut Objects<'a>, id: Value<'a>) -> Option<Value<'a>> {
    match *objects.sequence(id)? {
        [Value::Text("module"), class, ..] => Some(class),
        [Value::Text("storage"), class, Value::Text(key), _device, _len, ref rest @ ..] if key.len() <= LONGEST_KEY => {
            let offset = match rest.first().and_then(|&part| objects.sequence(part)) {
                Some(part) => part.get(1)?.size()?,
                None => 0,
            };
            objects.storages.push(Storage { key, element: class.element_type()?, offset });
            Some(Value::Storage(objects.storages.len() - 1))
        }
        _ => None,
    }
}

/// Python 3 fills an `OrderedDict` after making it, but Python 2 passes it a list of pairs.
fn ordered_dict<'a>(objects: &mut Objects<'a>, pairs: Option<Value<'a>>) -> Option<Value<'a>> {
    let mut items = Vec::new();
    if let Some(pairs) = pairs {
        let Value::Sequence(index) = pairs else { return None };
        // The list is made for this call. Emptying it keeps a file from having it copied again and again.
        for pair in std::mem::take(&mut objects.containers[index]) {
            items.extend(<[Value; 2]>::try_from(objects.sequence(pair)?).ok()?);
        }
    }
    Some(Value::Dict(objects.add_container(items)))
}

/// `element` is the tensor's type, where that is not its storage's.
fn tensor<'a>(
    objects: &Objects<'a>,
    arguments: &[Value],
    element: Option<&'static ElementType>,
    flags: Option<&Value>,
) -> Option<Tensor<'a>> {
    let [Value::Storage(storage), offset, shape, strides, ..] = *arguments else { return None };
    if flags.is_some_and(|&flags| !objects.entries(flags).is_empty()) {
        return Some(Tensor::Unreadable("a negated or conjugated view"));
    }
    let sizes = |value: Value| -> Option<Vec<usize>> {
        objects.sequence(value).filter(|sizes| sizes.len() <= MOST_AXES)?.iter().map(|size| size.size()).collect()
    };
    let storage = objects.storages[storage];
    let view = View {
        storage,
        element: element.unwrap_or(storage.element),
        offset: storage.offset.checked_add(offset.size()?)?,
        shape: sizes(shape)?,
        strides: sizes(strides)?,
    };
    (view.shape.len() == view.strides.len()).then_some(Tensor::View(view))
}

fn add_tensor<'a>(objects: &mut Objects<'a>, tensor: Tensor<'a>) -> Value<'a> {
    objects.tensors.push(tensor);
    Value::Tensor(objects.tensors.len() - 1)
}
