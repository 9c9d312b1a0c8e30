"""A job as plain data: a config, a model and a script. Its `repr` can be pasted into a test."""

from __future__ import annotations

import random
from typing import NamedTuple

# Where a script can call zero_grad, and what it can do by hand.
CLEARS = ("engine", "optimizer", "inner optimizer", "module", "module in place", "layers", "hand", "hand if present")
# How it can put other weights in a model.
SWAPS = ("through data", "in place", "state dict", "rebinding")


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
    edits_gradients: bool = False  # the optimizer turns NaN into zeros, and halves the rest
    decay: float = 0.0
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
    overflow (a step whose loss is infinite), overwrite (a layer's weights), swap (other weights in and out again, for
    a save or an evaluation), noise (added and taken off), saliency (through the bare module, on one rank), embed (call
    a submodule, on one rank). Before a micro-batch, and then cleared: drop (a batch), poison (drop one that is not
    finite), fail (in backward), probe (backward on the bare module), rival (a second engine trains through this one).
    In a micro-batch: read (every `.grad`), critic (the loss goes through a second engine). Before a step's
    last micro-batch: forget (clear the earlier ones). Before the update: halve or clip (the gradients), regret (clear
    them). For a whole step: spoil (one gradient is NaN).
    """

    kind: str
    layer: str = "a"  # that is frozen or thawed, or after which backward fails
    clear: str = "engine"  # one of CLEARS; after a failure, possibly nothing
    before: int = 0  # which micro-batch
    load: str = "all"  # what resume loads: or "module only", "no states", "older tag"
    swap: str = SWAPS[0]
    saves: bool = True  # while the weights are swapped; otherwise it evaluates
    alone: bool = False  # only rank 0 swaps
    accumulation: int = 1  # the critic's
    is_frozen: bool = False  # the critic, which then has no optimizer


BEFORE_A_MICRO_BATCH = ("drop", "poison", "fail", "probe", "rival")
WITHIN_A_STEP = (*BEFORE_A_MICRO_BATCH, "halve", "read", "critic", "spoil", "forget", "regret", "clip")
CLEARING = (*BEFORE_A_MICRO_BATCH, "saliency")


class Job(NamedTuple):
    config: Config = Config()
    model: Model = Model()
    steps: tuple[tuple[Action, ...], ...] = ((), ())
    # "engine" steps after each micro-batch, "direct" too but calls loss.backward(), and "bare" does that through
    # engine.module. "trainer" sets the boundary as Hugging Face's does, and "by hand", "forwards first" and "twice" (on
    # each graph) accumulate without telling DeepSpeed.
    loop: str = "engine"
    idle_clear: str = ""  # called before every micro-batch, by a script that relies on ZeRO-2/3 ignoring it
    seed: int = 0
    compiled: bool = False  # the calls of backward and step run under torch.compile

    def route(self, rank, step, number):
        model = self.model
        if not model.route_varies:
            return model.route
        chance = random.Random(str((self.seed, rank * (model.route_varies == "rank"), step, number)))
        return "".join(chance.sample(model.route, chance.randint(1, len(model.route))))

    @property
    def sums_in_fp32_under_zero1(self):
        return self.config.stage == 1 and self.config.fp32_sums

    @property
    def accumulates_by_hand(self):
        return self.loop in ("by hand", "forwards first", "twice")

    @property
    def reads_between_passes(self):
        """Whether it may read a `.grad` and start another pass in the same micro-batch, with no clear in between."""
        actions = [action for actions in self.steps for action in actions]
        guards_a_clear = any(each.clear == "hand if present" and each.kind in CLEARING for each in actions)
        return guards_a_clear or (self.does("read") and self.accumulates_by_hand and self.config.micro_batches > 1)

    def does(self, *kinds):
        return any(action.kind in kinds for actions in self.steps for action in actions)

    def with_actions(self, change):
        return self._replace(steps=tuple(tuple(map(change, actions)) for actions in self.steps))

    def with_config(self, **changes):
        return self._replace(config=self.config._replace(**changes))

    def with_model(self, **changes):
        return self._replace(model=self.model._replace(**changes))
