"""Finds attention of one query for each sequence."""

from anynpu import engines
from anynpu.fusion.form import FLOATS, Buffer, DenseAttention, PagedAttention
from anynpu.fusion.tape import Tape
from anynpu.fusion.views import View
from anynpu.fusion.work import Fused, Launch
from anynpu.ops.attention.description import Attention, sees_every_key

PAGED = "anynpu::attend"
_CUDNN = "_scaled_dot_product_cudnn_attention"
SDPA = (
    _CUDNN,
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
)


def attention_of(launch: Launch, tape: Tape) -> Fused | None:
    if not all(view.operand.is_plain for view in launch.reads):
        return None
    if launch.kind == PAGED:
        return paged(launch)
    return _dense(launch, tape) if launch.kind in SDPA else None


def is_plain_sdpa(launch: Launch, tape: Tape) -> bool:
    """Whether each query may see every key, and nothing but the result is used."""
    given = launch.arguments
    query, key, value = (given[name] for name in ("query", "key", "value"))
    return (
        key.sizes[:3] == value.sizes[:3]
        and key.sizes[0] == query.sizes[0]
        and not (given["dropout_p"] or given["is_causal"])
        and _are_floats(launch.reads)
        and all(tape.is_private(each, launch) for each in launch.writes[1:] if each.numel)
    )


def scale_and_bias(launch: Launch) -> tuple[float, View | None]:
    """Of SDPA. The bias has an element for each score."""
    given = launch.arguments
    (*queries, size), keys = given["query"].sizes, given["key"].sizes[2]
    bias = given.get("attn_bias") or given.get("attn_mask")
    scale = size**-0.5 if given["scale"] is None else given["scale"]
    return scale, bias and bias.broadcast_to((*queries, keys))


def _dense(launch: Launch, tape: Tape) -> Fused | None:
    given, out = launch.arguments, launch.writes[0]
    query, key, value = (given[name] for name in ("query", "key", "value"))
    if query.sizes[2] != 1 or not is_plain_sdpa(launch, tape):
        return None
    # With a head for each processor there is nothing to share out, and cuDNN's kernel is faster.
    heads = key.sizes[0] * key.sizes[1]
    if launch.kind == _CUDNN and heads >= engines.current().describe(tape.device).processors:
        return None
    views = [query.along(0, 1, 3), key.along(0, 2, 1, 3), value.along(0, 2, 1, 3)]
    scale, bias = scale_and_bias(launch)
    if bias:
        views.append(bias.along(0, 1, 3))
    views.append(out.along(0, 1, 3))
    at = _buffers(views)
    node = DenseAttention(at[0], at[1], at[2], at[3] if bias else None, at[-1], scale)
    return _fused(launch, views, node)


def paged(launch: Launch) -> Fused | None:
    """The launch is an operator or a Python task, and takes the fields of a description."""
    tensors = iter(launch.inputs)
    fields = (next(tensors) if each is ... else each for each in launch.captured.python_inputs())
    given = launch.arguments or dict(zip(Attention._fields, fields, strict=True))
    query, key, value, out = (given[name] for name in ("query", "key", "value", "out"))
    table, lengths = given["block_table"], given.get("key_lengths_on_device")
    lengths = lengths or given["key_lengths"]
    rest = [table, lengths] if isinstance(lengths, View) else [table]
    sequences = 1 if given["packed"] else 0  # their axis
    is_decode = (
        table
        and len(launch.reads) == 4 + len(rest)  # so it has no mask, scale or other extra
        and list(given["query_lengths"]) == [1] * query.sizes[sequences]
        and query.sizes[1 - sequences] == key.sizes[3] == value.sizes[3] == 1
        and sees_every_key(given["before"], given["after"], given["from_end"])
        and _are_floats([query, key, value, out])
    )
    if not is_decode:
        return None
    pools = key.along(0, 1, 2, 4), value.along(0, 1, 2, 4)
    views = [query.along(sequences, 2, 3), *pools, *rest, out.along(sequences, 2, 3)]
    at = _buffers(views)
    counts = at[4] if isinstance(lengths, View) else tuple(lengths)
    node = PagedAttention(at[0], at[1], at[2], at[3], counts, at[-1], given["scale"])
    return _fused(launch, views, node)


def _are_floats(views: list[View]) -> bool:
    dtype = views[0].dtype
    return dtype in FLOATS and all(each.numel and each.dtype == dtype for each in views)


def _buffers(views: list[View]) -> list[Buffer]:
    return [Buffer(position, view.layout) for position, view in enumerate(views)]


def _fused(launch: Launch, views: list[View], node: DenseAttention | PagedAttention) -> Fused:
    return Fused(
        stream=launch.stream,
        reads=views[:-1],
        writes=views[-1:],
        members=[launch],
        node=node,
        ending="attention is a kernel of its own",
    )
