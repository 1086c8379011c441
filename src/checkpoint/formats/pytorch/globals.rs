//! The names that a pickle may hold, and what each stands for.
//!
//! They are those with which PyTorch saves tensors, and those that Stable Diffusion's checkpoints and embeddings have
//! beside their tensors.

use anyhow::{Result, bail};

use crate::checkpoint::formats::header::printable;
use crate::tensor::DType;

#[derive(Clone, Copy)]
pub enum Global {
    OrderedDict,
    /// `torch.Size`, which is a tuple.
    Size,
    /// A module that only holds parameters or other modules.
    Container,
    /// Takes a storage, an offset, a shape and strides.
    RebuildTensor,
    /// The same for an untyped storage, with the tensor's type as the seventh argument.
    RebuildTensorWithType,
    /// Makes a parameter, or a tensor on a device, from the tensor that is its first argument.
    Wrap,
    /// Calls its first argument with its third, and gives the result attributes.
    RebuildFromType,
    /// Makes this kind of tensor, whose values cannot be mapped.
    RebuildUnreadable(&'static str),
    /// A class of storage, or a `torch.dtype`.
    Element(&'static ElementType),
    /// It has no bearing on any tensor.
    Inert,
}

pub struct ElementType {
    /// As in `torch.float32`.
    pub name: &'static str,
    /// As in `torch.FloatStorage`. Newer types have no class of their own.
    storage_class: Option<&'static str>,
    /// In bytes.
    pub size: usize,
    /// `None` if it is not read.
    pub dtype: Option<DType>,
}

impl ElementType {
    const fn new(name: &'static str, storage_class: Option<&'static str>, size: usize, dtype: Option<DType>) -> Self {
        Self { name, storage_class, size, dtype }
    }
}

static ELEMENT_TYPES: &[ElementType] = &[
    ElementType::new("float64", Some("DoubleStorage"), 8, Some(DType::F64)),
    ElementType::new("float32", Some("FloatStorage"), 4, Some(DType::F32)),
    ElementType::new("float16", Some("HalfStorage"), 2, Some(DType::F16)),
    ElementType::new("bfloat16", Some("BFloat16Storage"), 2, Some(DType::Bf16)),
    ElementType::new("float8_e4m3fn", None, 1, Some(DType::F8E4M3)),
    ElementType::new("float8_e5m2", None, 1, Some(DType::F8E5M2)),
    ElementType::new("int64", Some("LongStorage"), 8, Some(DType::I64)),
    ElementType::new("int32", Some("IntStorage"), 4, Some(DType::I32)),
    ElementType::new("int16", Some("ShortStorage"), 2, Some(DType::I16)),
    ElementType::new("int8", Some("CharStorage"), 1, Some(DType::I8)),
    ElementType::new("uint64", None, 8, Some(DType::U64)),
    ElementType::new("uint32", None, 4, Some(DType::U32)),
    ElementType::new("uint16", None, 2, Some(DType::U16)),
    ElementType::new("uint8", Some("ByteStorage"), 1, Some(DType::U8)),
    ElementType::new("bool", Some("BoolStorage"), 1, Some(DType::Bool)),
    ElementType::new("float8_e4m3fnuz", None, 1, None),
    ElementType::new("float8_e5m2fnuz", None, 1, None),
    ElementType::new("float8_e8m0fnu", None, 1, None),
    ElementType::new("float4_e2m1fn_x2", None, 1, None),
    ElementType::new("complex128", Some("ComplexDoubleStorage"), 16, None),
    ElementType::new("complex64", Some("ComplexFloatStorage"), 8, None),
    ElementType::new("complex32", None, 4, None),
    ElementType::new("qint32", Some("QInt32Storage"), 4, None),
    ElementType::new("qint8", Some("QInt8Storage"), 1, None),
    ElementType::new("quint8", Some("QUInt8Storage"), 1, None),
];

pub fn resolve(module: &str, name: &str) -> Result<Global> {
    if module == "torch"
        && let Some(element) =
            ELEMENT_TYPES.iter().find(|known| known.name == name || known.storage_class == Some(name))
    {
        return Ok(Global::Element(element));
    }
    Ok(match (module, name) {
        ("collections", "OrderedDict") => Global::OrderedDict,
        ("torch", "Size") => Global::Size,
        ("torch.storage", "UntypedStorage") => return resolve("torch", "ByteStorage"),
        ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2") => Global::RebuildTensor,
        ("torch._utils", "_rebuild_tensor_v3") => Global::RebuildTensorWithType,
        ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state") => Global::Wrap,
        ("torch._utils", "_rebuild_device_tensor_from_cpu_tensor") => Global::Wrap,
        ("torch._tensor", "_rebuild_from_type_v2") => Global::RebuildFromType,
        ("torch._utils", "_rebuild_device_tensor_from_numpy") => Global::RebuildUnreadable("stored as a NumPy array"),
        ("torch._utils", "_rebuild_sparse_tensor") => Global::RebuildUnreadable("sparse"),
        ("torch._utils", "_rebuild_qtensor") => Global::RebuildUnreadable("quantised by PyTorch"),
        ("torch._utils", "_rebuild_meta_tensor_no_storage") => Global::RebuildUnreadable("a shape without values"),
        // The original textual inversion keeps its vectors in a `ParameterDict`.
        ("torch.nn.modules.container", "ParameterDict" | "Sequential") => Global::Container,
        ("torch", "Tensor" | "device" | "per_tensor_affine" | "per_channel_affine")
        | ("torch.nn.parameter", "Parameter")
        | ("torch.serialization", "_get_layout")
        // Lightning files its callbacks' states under their classes, and keeps scores as NumPy's scalars.
        | ("pytorch_lightning.callbacks", "model_checkpoint")
        | ("pytorch_lightning.callbacks.model_checkpoint", "ModelCheckpoint")
        | ("numpy.core.multiarray" | "numpy._core.multiarray", "scalar" | "_reconstruct")
        | ("numpy", "dtype" | "ndarray")
        // Protocol 2 has no instructions for these built-in types, and spells `bytes` as encoded text.
        | ("__builtin__" | "builtins", "set" | "bytes" | "bytearray" | "complex")
        | ("_codecs", "encode") => Global::Inert,
        _ => bail!(
            "it names `{}.{}`, which is not among the things that a file of weights needs; nothing in it was run, but do not load it with Python unless you trust it, and use a safetensors copy of the model",
            printable(module),
            printable(name)
        ),
    })
}
