"""What can be asked of an engine's optimizer, with the answers for one that DeepSpeed has not wrapped."""

from __future__ import annotations

from typing import TYPE_CHECKING, AbstractSet, Any, Iterable

from ..layout import Holding, whole
from ..parameter import Param
from ..zero import is_zenflow

if TYPE_CHECKING:
    from torch import Tensor


class Wrapper:
    """A view with no state of its own. "Sums" are gradients that have left `.grad` and wait for the update."""

    class_name = ""  # DeepSpeed's
    groups = ""  # the attribute that lists the model's parameters
    wipes_grad = False  # as a pass begins
    is_flat = False  # a master copy holds several parameters, or parts of them
    carries_on = True  # the next pass finishes one that was left halfway

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.wraps = bool(self.class_name)

    def is_exact(self) -> bool:
        """False for a subclass: MiCS, ZenFlow and SuperOffload shard or step in ways of their own."""
        return type(self._optimizer).__name__ == self.class_name

    def own_schedule(self) -> str:
        """The name of a feature that reduces and updates when it sees fit, if one is in use."""
        if is_zenflow(self._optimizer):
            return "ZenFlow"
        return "SuperOffload" if "SuperOffload" in type(self._optimizer).__name__ else ""

    def inner(self) -> Any:
        """The optimizer that takes the step."""
        return self._optimizer.optimizer if self.wraps else self._optimizer

    def parameters(self) -> list[Param]:
        if self.wraps:
            return [param for group in getattr(self._optimizer, self.groups) for param in group]
        return [param for group in self._optimizer.param_groups for param in group["params"]]

    def covers_all(self, params: AbstractSet[Param]) -> bool:
        return all(param in params or not param.requires_grad for param in self.parameters())

    def masters(self) -> list[Holding]:
        """The tensors that the inner optimizer steps."""
        return list(map(whole, self.parameters()))

    def muon_method(self) -> str:
        """The wrapper's method that turns a step's gradients into Muon's updates, on releases that have one."""
        return ""

    def sums_for_muon(self) -> list[Holding] | None:
        """The gradients as that method finds them, with the loss scale. None if they are in the masters' `.grad`."""
        return None

    def _if_present(self, method: str) -> str:
        return method if hasattr(self._optimizer, method) else ""

    def loss_scale(self) -> float:
        """What the next step will divide the gradients by."""
        holder = getattr(self._optimizer, "loss_scaler", None) or getattr(self._optimizer, "loss_scale_config", None)
        return float(getattr(holder or self._optimizer, "cur_scale", 1))

    def shards_gradients(self) -> bool:
        return False

    def sums_at_once(self) -> bool:
        """Whether a hook adds each gradient to the sums, and leaves zeros in `.grad`."""
        return False

    def wait_for_reductions(self) -> None:
        """Make the current stream wait for the one on which ZeRO reads and reduces gradients."""
        from deepspeed.accelerator import get_accelerator

        for name in ("reduction_stream", "reduce_and_partition_stream"):
            if (stream := getattr(self._optimizer, name, None)) is not None:
                get_accelerator().current_stream().wait_stream(stream)

    def holds_sums(self) -> bool:
        """It looks at no tensor's values."""
        return False

    def in_sums(self, params: Iterable[Param]) -> list[Param]:
        """Those of them whose gradient may be in the sums."""
        return [param for param in params if param.requires_grad] if self.holds_sums() else []

    def sums(self, params: AbstractSet[Param]) -> Iterable[Tensor]:
        """This rank's parts of their sums."""
        return ()

    def discard(self, params: AbstractSet[Param], is_final: bool = False) -> None:
        """With `is_final` the update follows. It needs the buffers, and a loss scale must still see an overflow."""
        keeps_overflow = is_final and self.loss_scale() != 1
        for total in self.sums(params):
            total.mul_(0) if keeps_overflow else total.zero_()

    def divide(self, divisor: float) -> None:
        """Every gradient, between two micro-batches. After a step's last one, norms have been taken of the sums."""
        from deepspeed.accelerator import get_accelerator

        params = self.parameters()
        totals = [*self.sums(set(params)), *(each for param in params for each in loose_gradients(param))]
        get_accelerator().synchronize()  # reductions may be running
        for total in {each.data_ptr(): each for each in totals if each.numel()}.values():
            total.detach().div_(divisor)

    def is_halfway(self, has_failed: bool) -> bool:
        """Whether a pass that has stopped has left more behind than plain gradients in `.grad`."""
        return False

    def moved_by_unfinished_pass(self, params: Iterable[Param]) -> list[Param]:
        """Those of them whose gradient may have left `.grad`, in that pass or before it."""
        return [param for param in params if param.requires_grad]

    def finish_pass(self) -> None:
        """Put in the sums what a pass has left outside them. Needed only with `wipes_grad`, or without `carries_on`."""

    def empty_buckets(self) -> None:
        """Forget a pass that was left halfway."""


def loose_gradients(param: Param) -> list[Tensor]:
    """ZeRO-1 sums in `grad_accum` if the sums have another dtype than the weights."""
    return [each for each in (vars(param).get("grad_accum"), param.grad) if each is not None]


def chosen_from(groups: Any, sums: dict[int, Any], params: AbstractSet[Param]) -> Iterable[Tensor]:
    """`sums` has a list for each group's number, with a tensor for each of the group's parameters."""
    for number, pieces in sums.items():
        unpadded = (piece for piece in pieces or () if not getattr(piece, "_zero_padding", False))
        yield from (piece for param, piece in zip(groups[number], unpadded) if param in params)
