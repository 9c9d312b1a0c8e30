"""The check's view of a DeepSpeed engine or pipeline."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn

from ...registry import Edits
from ...views.layout import Holding, Layout, Sharing
from ...views.layout import deepspeed as layouts
from ...views.layout.deepspeed_masters import Optimizers
from ...views.wrappers import wrapper_of
from .. import foreign
from ..graphs import outside_graphs
from ..hooks import Hooks, Observer
from ..judging.evidence import Rules
from ..ledger import Ledger
from .passes import EnginePasses
from .pipeline import PipelinePasses
from .script import Script

_TOKEN_MEAN = (
    "Sum the loss over tokens and divide it by their number in the whole step, as the Trainer does for a model that "
    "takes num_items_in_batch"
)


class DeepSpeedJob:
    def __init__(self, engine: Any) -> None:
        self.model = self._engine = engine
        self._script: Script | None = None

    @property
    def steps_taken(self) -> int:
        return int(self._engine.global_steps)

    @functools.cached_property
    def _optimizers(self) -> Optimizers:
        return Optimizers(self._engine)

    def ranks(self) -> dist.ProcessGroup | None:
        return layouts.ranks_of(self._engine)

    def stages(self) -> int:
        return layouts.stage_count(self._engine) if self._engine.pipeline_parallelism else 1

    def roots(self) -> dict[str, nn.Module]:
        return {"": self._engine.module}

    def reader(self) -> nn.Module | None:
        engine = self._engine
        return None if engine.pipeline_parallelism and layouts.stage_in_phase(engine, 0) else engine.module

    def layout(self) -> Layout:
        return layouts.layout_of(self._engine, self._optimizers)

    def sharing(self) -> Sharing:
        return layouts.sharing_of(self._engine)

    def rules(self) -> Rules:
        engine, scaler = self._engine, self._grad_scaler()
        fp16_scale = wrapper_of(engine.optimizer).loss_scale() if engine.fp16_enabled() else 1.0
        scale = scaler.get_scale() if scaler else fp16_scale
        clip, is_dynamic = float(engine.gradient_clipping() or 0), engine.fp16_enabled() and engine.dynamic_loss_scale()
        zero_skips = engine.zero_optimization_stage() and not foreign.has_own_step(self._optimizers.inner, "deepspeed")
        skips_overflow = bool(scaler or is_dynamic or zero_skips)
        is_a_mean = engine.sequence_parallel_size == 1 and getattr(engine, "gradient_average", True)
        accumulation = engine.gradient_accumulation_steps()
        return Rules(self.steps_taken + 1, clip, scale, accumulation, skips_overflow, _TOKEN_MEAN, is_a_mean)

    def _grad_scaler(self) -> Any:
        """PyTorch's `GradScaler`, if the config's torch_autocast has made one."""
        without_zero = vars(self._engine).get("torch_autocast_z0_gradscaler")
        return without_zero or getattr(self._engine.optimizer, "torch_autocast_gradscaler", None)

    def follow_steps(self, edits: Edits, around_step: Callable[..., Any], on_end: Callable[[], object]) -> None:
        def destroy(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            on_end()
            return original(*args, **kwargs)

        edits.wrap(self._engine, "_take_model_step", outside_graphs(around_step, is_step=True))
        edits.wrap(self._engine, "destroy", destroy)

    def follow_backward(self, ledger: Ledger, hooks: Hooks, edits: Edits, at_step_start: bool) -> None:
        if self.stages() > 1:
            PipelinePasses(self._engine, ledger).install(hooks, edits)
        else:
            self._script = Script(self._engine, self._optimizers, ledger)
            self._script.install(edits, at_step_start)
            EnginePasses(self._engine, ledger, self._script).install(hooks, edits)

    @contextlib.contextmanager
    def updating(self, ledger: Ledger, clips: bool, on_ready: Callable[[bool], None]) -> Iterator[None]:
        unread: dict[int, Holding] = {}
        with ledger.doubts:
            unread.update((id(holding.tensor), holding) for holding in ledger.masters())

        def before_inner_step(optimizer: Any, args: Any, options: dict[str, Any]) -> None:
            """ZeRO steps its groups one after another, and has only the current one's gradients ready."""
            stepping = (id(tensor) for group in optimizer.param_groups for tensor in group["params"])
            masters = [unread.pop(key) for key in stepping if key in unread]
            with ledger.doubts:
                if masters and not getattr(optimizer, "found_inf", False):  # how GradScaler has a fused optimizer skip
                    ledger.consumed.read(masters, clips, _pending_factor(optimizer, options))
                    ledger.consumed.count_in_norm(ledger.layout.only_clipped() if clips else ())
            announce(masters)

        def before_muon(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            masters = [unread.pop(key) for key in list(unread)]
            with ledger.doubts:
                factor = 1 / wrapper_of(self._engine.optimizer).loss_scale()
                ledger.consumed.read(masters, clips, factor, self._optimizers.sums_for_muon())
            announce(masters)
            return original(*args, **kwargs)

        def announce(masters: list[Holding]) -> None:
            if masters and self._grad_scaler() is None:  # a GradScaler may skip on one rank alone
                norm = getattr(self._engine.optimizer, "_global_grad_norm", None)
                ledger.consumed.claimed_norm = 0.0 if norm is None else norm
                on_ready(not unread)

        edits = Edits()
        for inner in self._optimizers.inner:  # registered now, so as to come after the script's own hooks
            edits.on_undo(inner.register_step_pre_hook(Observer(before_inner_step)).remove)
        if self._optimizers.muon_method:
            edits.wrap(self._engine.optimizer, self._optimizers.muon_method, before_muon)
        try:
            with self._script.waiting() if self._script else contextlib.nullcontext():
                yield
        finally:
            edits.undo()

    def runs_foreign_code(self) -> bool:
        return foreign.replaces_methods([self._engine, self._engine.optimizer], "deepspeed")

    def lets_script_at_gradients(self) -> bool:
        engine, optimizers = self._engine, self._optimizers
        clips_otherwise = (
            getattr(engine.optimizer, "clip_grad", engine.gradient_clipping()) != engine.gradient_clipping()
        )
        return clips_otherwise or foreign.has_hooks(optimizers.inner, optimizers.parameters(), "deepspeed")

    def monitor(self, worst_error: float) -> None:
        if self._engine.monitor.enabled and self._engine.global_rank == 0:
            event = "Train/Samples/gradfix_error", worst_error, self._engine.global_samples
            self._engine.monitor.write_events([event])


def _pending_factor(optimizer: torch.optim.Optimizer, options: dict[str, Any]) -> torch.Tensor | float:
    """Fused optimizers are handed scaled gradients: by GradScaler with a divisor, and by ZeRO-3 with a factor."""
    divisor = getattr(optimizer, "grad_scale", None)
    return options.get("grad_scale", 1.0) / (1.0 if divisor is None else divisor)
