"""The parts of Lightning and accelerate that the patches use."""

from __future__ import annotations

from typing import Any, Protocol

from .engine import Engine


class Strategy(Protocol):
    handles_gradient_accumulation: bool
    lightning_module: LightningModule | None
    model: Any  # under DeepSpeed, its engine


class LightningTrainer(Protocol):
    accumulate_grad_batches: int
    strategy: Strategy
    fit_loop: Any


class LightningModule(Protocol):
    automatic_optimization: bool
    trainer: LightningTrainer


class EngineWrapper(Protocol):
    engine: Engine


class Accelerator(Protocol):
    deepspeed_engine_wrapped: EngineWrapper | None  # only under DeepSpeed
