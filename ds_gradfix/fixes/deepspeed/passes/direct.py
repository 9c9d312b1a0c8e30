"""Find the engines that a direct `loss.backward()` trains, and run it as a pass of theirs.

A pass through `engine.module` meets none of the engine's outputs. It is "bare", and stays ordinary PyTorch: scripts
take saliency maps and Fisher information so, also on one rank alone.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from ....views.engine import Engine, gradient_versions
from ....views.graph import as_list
from ....views.wrappers import has_zero12, wrapper_of
from . import clears, events
from .events import Next
from .graph import Division, Reach, engines_hooked_beneath, hooks_divide_each_once, reach_of
from .prologue import as_engine_backward, leave_backward
from .record import Left, Pass, Passes, Step, live_engines, passes_of
from .weight import direct_division, divided_gradients, each_divided_alone


class Claims(NamedTuple):
    roots: list[Any]
    reach: Reach
    own: list[Engine]  # the pass trains these
    bare: list[Engine]
    bypassed: list[Engine]  # some of their gradients pass no output hook
    beneath: list[Engine]  # it reaches these through the others, and they would end it too early by themselves


def claims_on(engines: Sequence[Engine], roots: list[Any], options: dict[str, Any]) -> Claims | None:
    """`options` are the keywords of `torch.autograd.backward`. None if no engine may claim the pass."""
    claimants = [engine for engine in engines if events.direct_pass_claimed.of(engine)]
    if not claimants or any(engine._running_engine_backward for engine in engines):
        return None
    reach = reach_of(roots)
    hooked = [mark.engine for mark in reach.hooks if mark.engine in claimants]
    bypassed = _owners_of(reach.leaves, claimants)
    if (inputs := options.get("inputs")) is not None:
        options["inputs"] = as_list(inputs.values() if isinstance(inputs, dict) else inputs)
        holders = [engine for engine in claimants if _owners_of(options["inputs"], [engine])]
        hooked, bypassed = ([engine for engine in each if engine in holders] for each in (hooked, bypassed))
    claims = Claims(roots, reach, list(dict.fromkeys(hooked)), [], bypassed, [])
    for engine in (engine for engine in bypassed if engine not in hooked):
        passes = passes_of(engine)
        if not engine._support_torch_style_backward:
            passes.step.has_unaided_pass |= passes.last_forward == engine.micro_steps
        elif engine in reach.unhooked or _is_meant_to_train(engine, passes):
            claims.own.append(engine)
            passes.step.keeps_more_than_stock = True
        else:
            claims.bare.append(engine)
    if claims.own and inputs is None:
        claims.beneath.extend(_counting_engines_beneath(claims, claimants))
    return claims


def _counting_engines_beneath(claims: Claims, claimants: Sequence[Engine]) -> list[Engine]:
    """Before 0.18.5 ZeRO ends a pass at its own last gradient, on each rank between other buckets of the rest."""
    others = [each for each in claimants if each not in claims.own and each not in claims.bare and has_zero12(each)]
    counting = [each for each in others if not hasattr(each.optimizer, "queue_post_backward_callback")]
    called = [
        each for each in counting if passes_of(each).last_forward == each.micro_steps and each.seq_dp_world_size > 1
    ]
    reached = engines_hooked_beneath(claims.roots) if called else ()
    return [engine for engine in called if engine in reached]


def _is_meant_to_train(engine: Engine, passes: Passes) -> bool:
    """Whether the script has shown that of a bare pass: by `engine.scale`, or by stepping on an earlier one."""
    return engine._manual_backward_expected or (passes.trains_bare and engine.module.training)


def _owners_of(tensors: Sequence[Any], engines: Sequence[Engine]) -> list[Engine]:
    """A parameter that several engines hold is the newest one's."""
    unowned, owners = set(map(id, tensors)), []
    for engine in reversed(engines):
        if unowned and (owned := unowned.intersection(map(id, engine.module.parameters()))):
            unowned -= owned
            owners.append(engine)
    return owners


@contextlib.contextmanager
def as_claimed(claims: Claims, begun: Mapping[Engine, Pass], grad_tensors: Any) -> Iterator[Any]:
    """Around autograd's work. Yields the gradients to start from."""
    for engine in claims.bare:
        _keep_local(engine, begun[engine])
    for engine in (*claims.own, *claims.beneath):
        settle(engine, passes_of(engine).step, Next.PASS)
    division, divisor, unlike = None, 1, _misdivided_by_one_another(claims)
    if unlike:
        division = Division(steps=0)
    elif claims.own:
        division, divisor = direct_division(claims.own, claims.reach, any(e in claims.bypassed for e in claims.own))
    for running in begun.values():
        running.division, running.divided_by = division, divisor
    with as_engine_backward([*claims.own, *claims.beneath]), each_divided_alone(
        unlike
    ) if unlike else contextlib.nullcontext():
        yield grad_tensors if divisor == 1 else divided_gradients(claims.roots, grad_tensors, divisor)
    for engine in claims.own:
        for listen in events.direct_pass_claimed.of(engine):
            listen(engine, begun[engine], claims.reach)
    for engine in claims.bare:
        leave_backward(engine)  # from 0.18.5 a gradient's hook takes the pass for a later part of the last one
        if (passes := passes_of(engine)).has_known_sums:
            begun[engine].versions = gradient_versions(engine)
            passes.step.leave(Left.BARE, begun[engine], wrapper_of(engine.optimizer).inner())


def _misdivided_by_one_another(claims: Claims) -> list[Engine]:
    """The engines of a pass in which one's hooks would divide another's gradients by other accumulation steps."""
    in_use = [each for each in live_engines() if each in claims.own or passes_of(each).last_forward == each.micro_steps]
    are_unlike = bool(claims.own) and len({engine.gradient_accumulation_steps() for engine in in_use}) > 1
    return in_use if are_unlike and not hooks_divide_each_once(claims.roots, in_use) else []


def _keep_local(engine: Engine, bare: Pass) -> None:
    """ZeRO-1/2 would involve the other ranks once a bucket is full."""
    passes = passes_of(engine)
    if passes.has_known_sums and not passes.reduces_by_hand:
        clears.before_bare_pass(engine, passes.step, bare)
        bare.stays_in_grad = True


def lets_another_engine_through(engine: Engine, step: Step) -> bool:
    """In place of the prologue, which without ZeRO takes such a pass for a direct call, and refuses it."""
    if engine._support_torch_style_backward or engine._running_engine_backward:
        return False
    listeners = events.another_engine_let_through.of(engine)
    if not (listeners and any(other._running_engine_backward for other in live_engines())):
        return False
    for listen in listeners:
        listen(engine)
    step.has_unaided_pass = True
    return True


def settle(engine: Engine, step: Step, following: Next) -> None:
    if step.has_unaided_pass or Left.BARE in step.left:
        for listen in events.unclaimed_pass_found.of(engine):
            listen(engine, following)
