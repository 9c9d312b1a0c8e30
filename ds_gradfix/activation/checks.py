"""Check each engine and Megatron optimizer without a call in the script: by default, by the flag or by the variable."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import TYPE_CHECKING, Any, Mapping

from _ds_gradfix_boot.import_hook import when_imported

from ..checking import options
from ..fixes import DEEPSPEED, MEGATRON
from ..registry import Edits, Framework, Original, Registry, State
from ..views.megatron import optimizers_in
from . import settings

if TYPE_CHECKING:
    from ..checking.certainty import Standing

_ENGINES, _OPTIMIZERS = "deepspeed.runtime.engine", "megatron.core.optimizer"


class Checks:
    def __init__(self, registry: Registry, known_ids: settings.KnownIds) -> None:
        self._registry, self._known_ids = registry, known_ids
        self._engine_edits, self._megatron_edits = Edits(), Edits()
        self.by_default = True  # `verify` proves the patches alone
        self._is_wanted = self._watches_megatron = False
        self._engines: weakref.WeakSet[Any] = weakref.WeakSet()  # that have been built
        self._loading: set[type] = set()  # the Megatron optimizers whose loads are watched
        # For each member of a followed Megatron optimizer: the model chunks, and that optimizer.
        self._members: weakref.WeakKeyDictionary[Any, tuple[list[Any], weakref.ref[Any]]] = weakref.WeakKeyDictionary()

    def watch(self, is_asked_for: bool = False) -> None:
        """Call it after each change of the selection, each import of a framework, and each config that is parsed."""
        self._is_wanted = is_asked_for or not self._registry.selection.off_because or bool(options.from_environment())
        self._engine_edits.undo()  # and wrap afresh: leaving `zero.Init` puts back the constructors that it found
        if self._is_wanted and (engine := getattr(sys.modules.get(_ENGINES), "DeepSpeedEngine", None)):
            for name, handler in (
                ("__init__", self._build_engine),
                ("_configure_optimizer", self._attach_optimizer),
                ("load_checkpoint", self._resume_engine),
            ):
                wrapper = self._engine_edits.intercept(engine, name, aliased=False)
                wrapper.call = functools.partial(handler, wrapper.original)
        if self._is_wanted:
            when_imported(_OPTIMIZERS, self._watch_megatron)
        else:
            self._megatron_edits.undo()
            self._watches_megatron = False
            self._loading.clear()

    def _build_engine(self, original: Original, engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        self.engine_built(engine)

    def engine_built(self, engine: Any) -> None:
        if engine not in self._engines:
            self._engines.add(engine)
            if self._flag_of(engine).audit:
                from ..checking.audit import audit

                audit(engine)
            self._follow_engine(engine)

    def _attach_optimizer(self, original: Original, engine: Any, *args: Any, **kwargs: Any) -> Any:
        """Some trainers build their optimizer once the engine has split the model."""
        result = original(engine, *args, **kwargs)
        if engine in self._engines:
            _end_check(engine, None)
            self._follow_engine(engine)
        return result

    def _resume_engine(self, original: Original, engine: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(engine, *args, **kwargs)
        self._follow_engine(engine)
        return result

    def _flag_of(self, engine: Any) -> settings.Settings:
        return settings.from_config({} if settings.forced_off() else engine._config._param_dict, self._known_ids)

    def _follow_engine(self, engine: Any) -> None:
        from ..views.wrappers import only_infers

        if not only_infers(engine):
            standing = functools.partial(self._standing, DEEPSPEED, engine._config._param_dict)
            self._follow(engine, None, self._flag_of(engine).check, standing)

    def _watch_megatron(self) -> None:
        module = sys.modules[_OPTIMIZERS]
        if self._is_wanted and not self._watches_megatron and hasattr(module, "ChainedOptimizer"):
            self._watches_megatron = True
            self._megatron_edits.wrap(module, "get_megatron_optimizer", self._build_optimizer)
            self._megatron_edits.wrap(module.ChainedOptimizer, "__init__", self._chain)

    def _build_optimizer(self, original: Original, config: Any, model_chunks: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = original(config, model_chunks, *args, **kwargs)
        self.optimizer_built(model_chunks, optimizer)
        return optimizer

    def optimizer_built(self, chunks: list[Any], optimizer: Any) -> None:
        for member in optimizers_in(optimizer):
            self._members[member] = chunks, weakref.ref(optimizer)
        if type(optimizer) not in self._loading:
            self._loading.add(type(optimizer))
            self._megatron_edits.wrap(type(optimizer), "load_state_dict", self._resume_optimizer)
        self._follow(chunks, optimizer, None, functools.partial(self._standing, MEGATRON, None))

    def _chain(self, original: Original, chain: Any, *args: Any, **kwargs: Any) -> None:
        """Megatron's Muon, among others, takes the members of a finished optimizer into a new one."""
        original(chain, *args, **kwargs)
        known = [self._members[member] for member in optimizers_in(chain) if member in self._members]
        for chunks, optimizer in known:
            _end_check(chunks, optimizer())
        if known:
            self.optimizer_built(list(dict.fromkeys(chunk for chunks, _ in known for chunk in chunks)), chain)

    def _resume_optimizer(self, original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(optimizer, *args, **kwargs)
        chunks, followed = next(filter(None, map(self._members.get, optimizers_in(optimizer))), (None, None))
        if chunks is not None and followed is not None and followed() is optimizer:
            self.optimizer_built(chunks, optimizer)
        return result

    def _follow(self, model: Any, optimizer: Any, by_flag: options.CheckOptions | None, standing: Any) -> None:
        """The variable has the last word. What the flag accepts stays accepted, and a deep check stays deep."""
        by_variable = options.from_environment()
        if by_variable and by_variable.steps and by_flag:
            accept = tuple(sorted({*by_variable.accept, *by_flag.accept}))
            by_variable = by_variable._replace(accept=accept, deep=by_variable.deep or by_flag.deep)
        asked = by_variable or by_flag
        wanted = asked or (
            options.CheckOptions() if self.by_default and not self._registry.selection.off_because else options.OFF
        )
        if wanted.steps:
            from ..checking.start import running_on, start
            from ..peers.job import is_dry_run

            if running := running_on(model, optimizer):
                running.check_again()
            elif asked or not is_dry_run():
                start(model, optimizer, wanted, standing, is_asked_for=asked is not None)

    def _standing(self, framework: Framework, config: Mapping[str, Any] | None) -> Standing:
        from ..checking.certainty import Standing
        from ..registry.releases import installed_version, why_untested
        from .facts import facts_of, may_expose

        registry, version = self._registry, installed_version(framework)
        registry.look_for_bypasses()
        decisions, selection = registry.decisions(framework), registry.selection
        is_chosen = any(decisions[name].state is State.DISABLED for name in selection.disable & decisions.keys())
        facts = {} if config is None else facts_of(config, version)
        missing = [
            f"{patch.id}, which is not applied ({decisions[patch.id].reason}). Its fault: {patch.fault}"
            for patch in registry.patches(framework)
            if patch.silent and decisions[patch.id].is_unasked_for and may_expose(facts, patch.configs)
        ]
        return Standing(is_chosen or bool(selection.off_because), not why_untested(framework, version), tuple(missing))


def _end_check(model: Any, optimizer: Any) -> None:
    from ..checking.start import running_on

    if check := running_on(model, optimizer):
        check.make_way()
