"""Cut ZeRO-3's tensors for all ranks at once, by viewing a collective's buffer as a table with a row for each rank."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

from ....registry import Original, Patch, Unrecognised
from . import seams
from .standing_in import expect_nothing_but, in_place_of

if TYPE_CHECKING:
    from torch import Tensor


def _probe() -> None:
    import torch

    if not hasattr(torch, "_chunk_cat"):
        raise Unrecognised("it needs torch 2.3")
    seams.SCATTER.expect(starts_with=["tensors", "group"], uses=["div_", "_torch_reduce_scatter_fn"])
    expect_nothing_but(
        seams.SCATTER,
        "_torch_reduce_scatter_fn append cat ceil chunk device dist div_ dtype empty enumerate get_rank "
        "get_world_size instrument_w_nvtx len math narrow numel range torch tuple view",
    )
    seams.FINISH_GATHER.expect(uses=["allgather_handle", "partitions", "quantization", "use_secondary_tensor"])
    expect_nothing_but(
        seams.FINISH_GATHER,
        "active_partition allgather_handle AllGatherCoalescedHandle append AVAILABLE backend cat complete "
        "current_stream data data_buffer dequantize device ds_numel ds_secondary_tensor_num_of_groups ds_shape "
        "ds_status ds_summary ds_tensor dtype get_accelerator INFLIGHT instrument_w_nvtx is_quantized_partition "
        "is_synchronized_device min narrow params partition_sz partitions quant_handle quantization quantized_param"
        " range record_stream scale_buffer to torch use_secondary_tensor view wait world_size ZeroParamStatus",
    )


def _scatter(original: Original, tensors: Sequence[Tensor], group: Any = None) -> list[Tensor]:
    import torch
    from deepspeed import comm
    from deepspeed.runtime.comm import coalesced_collectives

    sizes = [tensor.numel() for tensor in tensors]
    if not all(sizes) or len({tensor.dtype for tensor in tensors}) != 1:
        return original(tensors, group)
    rank, ranks = comm.get_rank(group), comm.get_world_size(group)
    widths = [-(-size // ranks) for size in sizes]
    with torch.no_grad():
        if sizes == [widths[0] * ranks]:
            table = tensors[0].view(ranks, -1)
        else:
            table = torch._chunk_cat([tensor.view(-1) for tensor in tensors], 0, ranks)
        own_row = table.div_(ranks)[rank]
        coalesced_collectives._torch_reduce_scatter_fn(table.view(-1), own_row, group=group)
        parts = zip(own_row.split(widths), sizes, widths)
        return [
            part if size >= (rank + 1) * width else part[: max(size - rank * width, 0)] for part, size, width in parts
        ]


def _table_of(handle: Any) -> Tensor | None:
    """The gathered buffer, if it holds plain values that need no cast."""
    if handle.complete or handle.quantization or handle.use_secondary_tensor:
        return None
    first, last, ranks = handle.partitions[0], handle.partitions[-1], handle.world_size
    width = first.numel()
    is_one_buffer = first.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()
    is_one_buffer &= last.storage_offset() - first.storage_offset() == (ranks - 1) * width
    is_plain = first.is_floating_point() and all(param.ds_tensor.dtype == first.dtype for param in handle.params)
    return first.as_strided((ranks, width), (width, 1)) if width and is_one_buffer and is_plain else None


def _joined(columns: Tensor, size: int) -> Tensor:
    """The first `size` elements, row after row, in memory of their own."""
    import torch

    if size == columns.numel():
        return columns.clone(memory_format=torch.contiguous_format)
    whole, (rows, rest) = columns.new_empty(size), divmod(size, columns.shape[1])
    whole[: size - rest].view(rows, columns.shape[1]).copy_(columns[:rows])
    whole[size - rest :].copy_(columns[rows, :rest])
    return whole


def _finish_gather(original: Original, handle: Any, *args: Any, **kwargs: Any) -> None:
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    records_stream = all(args) and all(kwargs.values())  # else DeepSpeed keeps the pieces alive by other means
    is_inflight = all(param.ds_status == ZeroParamStatus.INFLIGHT for param in handle.params)
    if not (records_stream and is_inflight) or (table := _table_of(handle)) is None:
        original(handle, *args, **kwargs)
        return
    handle.allgather_handle.wait()
    for param, columns in zip(handle.params, table.split([each.ds_tensor.ds_numel for each in handle.params], 1)):
        param.data = _joined(columns, param.ds_numel).view(param.ds_shape)
        param.ds_status = ZeroParamStatus.AVAILABLE
    if not get_accelerator().is_synchronized_device():
        table.record_stream(get_accelerator().current_stream())
    handle.complete = True


PATCH = Patch(
    id="speed-rank-slices",
    fault="ZeRO-3 slices each tensor once for each rank, in Python",
    mends=False,
    probe=_probe,
    handlers=(in_place_of(seams.SCATTER, _scatter), in_place_of(seams.FINISH_GATHER, _finish_gather)),
)
