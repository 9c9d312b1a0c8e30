"""A job as plain data: a config, a model and a script. Its `repr` can be pasted into a test."""

from __future__ import annotations

import random
from typing import NamedTuple

# Where a script can call zero_grad, and what it can do by hand.
CLEARS = ("engine", "optimizer", "inner optimizer", "module", "module in place", "layers", "hand", "hand if present")


class Config(NamedTuple):
    stage: int = 2
    ranks: int = 1
    tensor_parallel: bool = False  # if so, the ranks hold parts of different sizes, and none has a replica
    precision: str = "fp32"  # or bf16, fp16, "fp16 dynamic"
    fp32_sums: bool = False
    offload: bool = False
    bucket: int = 1000
    overlap: bool = False
    contiguous: bool = True
    reduce_scatter: bool = True
    persistent: bool = False  # whether ZeRO-3 keeps the weights gathered
    clipping: float = 0.0
    micro_batches: int = 1
    autocast: str = ""  # or bf16, fp16; the weights are then fp32
    predivide: float = 1.0
    immediate: bool = False  # bf16's immediate_grad_update
    fetch_by_all_reduce: bool = False
    optimizes_frozen: bool = False  # whether the optimizer is given the frozen parameters too
    muon: bool = False  # in place of SGD, without momentum; the biases are then frozen
    hpz: bool = False
    sequence_parallel: bool = False  # if so, each rank's loss is a part of one sum

    @property
    def loss_factor(self):
        """Keeps clear of overflow at the scale that GradScaler starts with."""
        return 2**-8 if self.autocast == "fp16" else 1.0


class Model(NamedTuple):
    width: int = 4
    frozen: tuple[str, ...] = ()  # layers, from the start
    tied: bool = False
    checkpoint: str = ""  # or reentrant, "not reentrant"
    leaf: str = ""  # a ZeRO-3 leaf around the branches, which returns a tensor or a dict, or is "never called"
    returns: str = "loss"  # or a dict with the logits, or an object in which DeepSpeed finds no tensor
    route: str = "ab"  # the branches that run, of a, b and c
    route_varies: str = ""  # by "micro-batch", or by "rank" too
    # A "frozen gain" in each branch, a "proxy" around the head, an "empty" parameter, a "sparse" table, or "tiles".
    oddity: str = ""
    spread: str = ""  # a first layer that two ranks share: "experts" or "autotp"


class Action(NamedTuple):
    """Something that a script does besides training.

    Between steps: freeze, thaw, clear, evaluate, stall (on one rank), resume, restart (with a new process group),
    overflow (a step whose loss is infinite), overwrite (a layer's weights). Before a micro-batch, and then cleared:
    drop (a batch), poison (drop one that is not finite), fail (in backward), probe (backward on the bare module), rival
    (a second engine trains through this one). Before the update: halve (the gradients).
    """

    kind: str
    layer: str = "a"  # that is frozen or thawed, or after which backward fails
    clear: str = "engine"  # one of CLEARS; after a failure, possibly nothing
    before: int = 0  # which micro-batch
    load: str = "all"  # what resume loads: or "module only", "no states", "older tag"


BEFORE_A_MICRO_BATCH = ("drop", "poison", "fail", "probe", "rival")
WITHIN_A_STEP = (*BEFORE_A_MICRO_BATCH, "halve")


class Job(NamedTuple):
    config: Config = Config()
    model: Model = Model()
    steps: tuple[tuple[Action, ...], ...] = ((), ())
    # "engine" steps after each micro-batch, "direct" too but calls loss.backward(), "trainer" sets the boundary as
    # Hugging Face's does, and "by hand", "forwards first" and "twice" (on each graph) accumulate without telling
    # DeepSpeed.
    loop: str = "engine"
    idle_clear: str = ""  # called before every micro-batch, by a script that relies on ZeRO-2/3 ignoring it
    seed: int = 0

    def route(self, rank, step, number):
        model = self.model
        if not model.route_varies:
            return model.route
        chance = random.Random(str((self.seed, rank * (model.route_varies == "rank"), step, number)))
        return "".join(chance.sample(model.route, chance.randint(1, len(model.route))))

    @property
    def sums_in_fp32_under_zero1(self):
        return self.config.stage == 1 and self.config.fp32_sums

    def does(self, *kinds):
        return any(action.kind in kinds for actions in self.steps for action in actions)

    def with_actions(self, change):
        return self._replace(steps=tuple(tuple(map(change, actions)) for actions in self.steps))

    def with_config(self, **changes):
        return self._replace(config=self.config._replace(**changes))

    def with_model(self, **changes):
        return self._replace(model=self.model._replace(**changes))
