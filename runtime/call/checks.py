"""What a kernel asks of its arguments. Nothing here reads a tensor's values, so nothing waits for the GPU."""

import numbers
from collections.abc import Mapping, Sequence

import torch

from fmhagen.runtime.call import dropout, fp8, masks
from fmhagen.runtime.call.layout import Layout
from fmhagen.runtime.call.tensors import DTYPES, Tensors, in_place, not_in_place, writable_layout
from fmhagen.runtime.interface import Argument, Interface, Sizes

MAX_SPLITS = 1024
MAX_POSITIONS = 2**21  # under a condition or an attn_mask

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def check_tensors(interface: Interface, given: Tensors, spec_keys: Mapping[str, str]) -> Sizes:
    """Holds each tensor to its declaration. `spec_keys` say what a spec needs for a tensor that this one lacks."""
    declared = declarations(interface, given, spec_keys)
    sizes: dict[str, int] = {}
    sources: dict[str, str] = {}  # the tensor that first had each dimension
    for key, argument in declared.items():
        tensor = given[key]
        _check_kind(key, tensor, DTYPES[argument.dtype], given["q"])
        if tensor.requires_grad and torch.is_grad_enabled():
            raise no_backward(interface, key)
        if key in fp8.SCALES:
            _check_scale(key, tensor, sizes)
        elif key != masks.KEY:
            _check_shape(key, tensor.shape, argument.caller_dims, sizes, sources)
    check_heads(sizes["heads_q"], sizes["heads_kv"])
    if interface.page:
        check_pages(interface.page, sizes["page_size"], sizes["max_pages"])
    if interface.rotary:
        check_rotary(sizes["rotary_pairs"], interface.head_dim_qk)
    if interface.appends and sizes["batch"]:
        _check_appended(given, declared)
    if interface.kv_dtype:
        _check_never_copied(given, declared)
    if interface.patterned:
        check_positions(sizes, sources)
    if masks.KEY in declared:
        sizes |= masks.sizes_of(mask_layout(given[masks.KEY], sizes))
    if interface.v_is_k and "v" in given:
        _check_v_is_k(given["k"], given["v"])
    return sizes


def check_options(interface: Interface, return_lse: bool, num_splits: int | None) -> None:
    if return_lse and "lse" not in interface.arguments:
        cause = "has `lse: false`" if interface.normalized else "returns a Partial, whose LSE fmhagen.merge gives"
        cause = f"has `function: {interface.function}`, and so no LSE" if interface.pointwise else cause
        raise ValueError(f"return_lse cannot be used: this kernel {cause}")
    if num_splits is None:
        return
    if not (interface.decode or interface.planned):
        raise ValueError("num_splits needs a spec with `decode: true` or `schedule: {order: planned}`")
    if not is_whole(num_splits) or not 1 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits is {num_splits!r}, and must be None or a whole number from 1 to {MAX_SPLITS}")


def no_backward(interface: Interface, key: str) -> ValueError:
    if interface.kv_dtype:
        return no_fp8_gradient(key)
    if interface.appends:
        cause = "there is no gradient through a cache that is appended to: detach it"
    elif interface.cache in ("paged", "pooled"):
        cause = f"there is no gradient through a {interface.cache} cache: use a dense or a padded one"
    else:
        cause = "this kernel has no backward: add `backward: true` to its spec"
    return ValueError(f"{key} requires grad, and {cause}, or call it under torch.no_grad()")


def no_fp8_gradient(key: str) -> ValueError:
    return ValueError(
        f"{key} requires grad, and there is no gradient through FP8: detach it, or call it under torch.no_grad()"
    )


def no_bias_gradient() -> ValueError:
    return ValueError(
        "attn_mask requires grad, and this kernel gives it none: add `backward: {bias: true}` to its spec, "
        "or detach the mask"
    )


def not_deterministic() -> RuntimeError:
    return RuntimeError(
        "the gradients of attention with `indices` are summed in no fixed order, and deterministic ones were asked "
        "for, by `deterministic=True` or by torch.use_deterministic_algorithms"
    )


def mask_layout(mask: torch.Tensor, sizes: Sizes) -> Layout:
    if layout := masks.layout_of(mask, sizes):
        return layout
    keys = "max_pages * page_size" if "pages" in sizes else "seq_k"
    raise ValueError(
        f"attn_mask has shape {tuple(mask.shape)}, and must broadcast to (batch, heads_q, seq_q, {keys}), "
        f"which is {masks.scores_shape(sizes)}"
    )


def check_dense(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}") from None
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ValueError(f"{name} is a sparse or nested tensor, and must be a dense one") from None


def check_group(name: str, group: object) -> None:
    if not isinstance(group, Mapping):
        raise TypeError(f"{name} must be a dict of tensors by name, not {type(group).__name__}") from None


def is_whole(value: object) -> bool:
    return isinstance(value, int | numbers.Integral) and not isinstance(value, bool)


def checked_scale(scale: float) -> float:
    if type(scale) is not float:
        if isinstance(scale, torch.Tensor) and (scale.dim() or scale.requires_grad or not scale.is_cpu):
            raise TypeError("scale must be a number, or a CPU tensor with no dimensions and no gradient")
        if not hasattr(scale, "__float__"):
            raise TypeError(f"scale must be a number, not {type(scale).__name__}")
        scale = float(scale)
    if not abs(scale) <= _LARGEST_FLOAT32:
        raise ValueError(f"scale is {scale}, and must be finite in fp32")
    return scale


def declarations(interface: Interface, given: Tensors, spec_keys: Mapping[str, str]) -> dict[str, Argument]:
    """The declaration of each tensor given: the inputs, a v that is k, and out. A d_lse or a scale may be left out."""
    arguments = interface.arguments
    declared = {interface.keys[name]: arguments[name] for name in interface.inputs}
    if interface.v_is_k and "v" in given:
        declared["v"] = arguments["k"]._replace(dims=(*arguments["k"].dims[:-1], interface.head_dim_v))
    if "out" in given and "out" in arguments:
        declared["out"] = arguments["out"]
    for key in ("d_lse", *fp8.SCALES):
        if key not in given:
            declared.pop(key, None)
    if declared.keys() != given.keys():
        _name_the_difference(declared, given, spec_keys)
    return declared


def _name_the_difference(declared: Mapping[str, Argument], given: Tensors, spec_keys: Mapping[str, str]) -> None:
    for key in (key for key in given if key not in declared):
        keyword = key.partition("[")[0]
        if any(argument.group == key for argument in declared.values()):
            check_group(key, given[key])
        if keyword in declared:
            check_dense(keyword, {})
        needs = f": that needs a spec with {spec_keys[keyword]}" if keyword in spec_keys else ""
        raise TypeError(f"this kernel takes no {'dropout_p' if key == dropout.KEY else key}{needs}")
    raise TypeError(f"this kernel also needs {' and '.join(key for key in declared if key not in given)}")


def _check_kind(key: str, tensor: torch.Tensor, dtype: torch.dtype, q: torch.Tensor) -> None:
    check_dense(key, tensor)
    if tensor.dtype is not dtype:
        remedy = ": convert it with .int()" if (tensor.dtype, dtype) == (torch.int64, torch.int32) else ""
        raise ValueError(f"{key} is {tensor.dtype}, and this kernel needs {dtype}{remedy}")
    if tensor.device != q.device:
        raise ValueError(f"{key} is on {tensor.device}, and q is on {q.device}")


def _check_shape(
    key: str, shape: torch.Size, dims: Sequence[int | str], sizes: dict[str, int], sources: dict[str, str]
) -> None:
    """Adds to `sizes` and `sources` the dimensions that no earlier tensor had."""
    fits = len(shape) == len(dims)
    for dim, size in zip(dims, shape, strict=True) if fits else ():
        if isinstance(dim, int):
            fits &= dim == size
            continue
        name = dim.removesuffix(" + 1")
        size -= name != dim
        if name not in sizes and size >= 0:
            sizes[name], sources[name] = size, key
        fits &= sizes.get(name) == size
    if fits:
        return
    named = [dim.removesuffix(" + 1") for dim in dims if isinstance(dim, str)]
    wanted = f"({', '.join(map(str, dims))}{',' * (len(dims) == 1)})"
    known = [f"{dim} is {sizes[dim]} in {sources[dim]}" for dim in named if sources.get(dim, key) != key]
    where = f", where {' and '.join(known)}" if known else ""
    raise ValueError(f"{key} has shape {tuple(shape)}, and must be {wanted}{where}")


def _check_scale(key: str, scale: torch.Tensor, sizes: Sizes) -> None:
    if fp8.scale_count(scale, heads := sizes[fp8.SCALES[key]]) is None:
        raise ValueError(
            f"{key} has shape {tuple(scale.shape)}, and must be () or (1,), or ({heads},) for {key[0]}'s heads"
        )


def _check_never_copied(given: Tensors, declared: Mapping[str, Argument]) -> None:
    for key in ("k", "v"):
        if key in given and given[key].numel() and not in_place(given[key], declared[key]):
            raise not_in_place(f"{key} cannot be read in place, and an FP8 cache is never copied", given[key])


def check_heads(heads_q: int, heads_kv: int) -> None:
    if heads_q % heads_kv if heads_kv else heads_q:
        raise ValueError(f"q has {heads_q} heads, which is no multiple of k's {heads_kv}")


def check_pages(page: int, page_size: int, max_pages: int) -> None:
    if page_size % page or not page_size:
        raise ValueError(f"k has pages of {page_size}, and this kernel needs a multiple of {page}")
    if max_pages * page_size >= 2**31:
        raise ValueError(f"page_table has {max_pages} pages for a sequence, which makes 2^31 keys or more")


def check_rotary(pairs: int, head_dim: int) -> None:
    if pairs % 8 or 2 * pairs > head_dim:
        raise ValueError(f"rotary_cos has {pairs} columns, and must have a multiple of 8 up to half of {head_dim}")


def _check_appended(given: Tensors, declared: Mapping[str, Argument]) -> None:
    """The keys would be lost with a copy of the cache, or with a launch that is left out."""
    for key in ("q", "k_new", "rotary_cos"):
        if key in given and not given[key].numel():
            raise ValueError(f"{key} is empty, and must not be in a call that appends keys")
    for key in ("k", "v"):
        if key in given:
            writable_layout(key, given[key], declared[key])


def check_positions(sizes: Sizes, sources: Mapping[str, str]) -> None:
    """Under a condition or an attn_mask. `sources` name the tensor that first had each dimension."""
    counts = {dim: sizes[dim] for dim in ("seq_q", "seq_k", "tokens_q", "tokens_k") if dim in sizes}
    if "pages" in sizes:
        counts["max_pages * page_size"] = positions = sizes["max_pages"] * sizes["page_size"]
        if sizes.get("positions", positions) != positions:
            raise ValueError(
                f"{sources.get('positions')} has {sizes['positions']} positions, and must have max_pages * page_size, "
                f"which is {positions}"
            )
    for dim, count in counts.items():
        if count > MAX_POSITIONS:
            raise ValueError(f"{dim} is {count}, and `where` and attn_mask allow 2^21 positions at most")


def _check_v_is_k(k: torch.Tensor, v: torch.Tensor) -> None:
    if v.numel() and (v.data_ptr() != k.data_ptr() or Layout.of(v).steps() != Layout.of(k).steps()):
        raise ValueError(f"v must be k[..., :{v.shape[-1]}] or be left out, as this kernel reads V from K")
