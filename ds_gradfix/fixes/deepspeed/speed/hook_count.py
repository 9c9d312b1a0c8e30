"""Count the parameters that a backward pass will reach once in that pass, and with less work for each."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

from ....registry import Original, Patch
from ..zero.seams import COUNT_USED
from .standing_in import expect_nothing_but, in_place_of

if TYPE_CHECKING:
    from torch import Tensor

# The latest count, by autograd's number for the pass and the list's id. No later pass has that number.
_latest: dict[tuple[int, int], int] = {}


def _probe() -> None:
    COUNT_USED.expect(starts_with=["parameters"], uses=["_will_engine_execute_node"])
    expect_nothing_but(
        COUNT_USED,
        "_C _current_graph_task_id _get_grad_fn_or_grad_acc _will_engine_execute_node add "
        "check_internal_apis_for_count_used_parameters enable_grad int isinstance map requires_grad RuntimeError "
        "set sum Tensor torch torch.autograd.graph",
    )


def _count(parameters: Sequence[Any]) -> int:
    import torch

    with torch.enable_grad():
        trained = [each for each in parameters if each.requires_grad]
        nodes = {each.grad_fn or each.view_as(each).grad_fn.next_functions[0][0] for each in trained}
    return sum(map(torch._C._will_engine_execute_node, nodes))


def _count_once(original: Original, parameters: Sequence[Tensor]) -> int:
    import torch

    key = torch._C._current_graph_task_id(), id(parameters)
    if (count := _latest.get(key)) is None:
        # DeepSpeed's function must have worked once, which shows that this torch has what a count needs.
        count = _count(parameters) if _latest and key[0] != -1 else original(parameters)
        _latest.clear()
        _latest[key] = count
    return count


PATCH = Patch(
    id="speed-hook-count",
    fault="ZeRO counts the parameters of a backward pass slowly, and on 0.18.5 and 0.18.6 again for each of them",
    affected=">=0.18.3",
    mends=False,
    probe=_probe,
    handlers=(in_place_of(COUNT_USED, _count_once),),
)
