"""What the arguments of a Megatron-LM job say about the settings that faults depend on."""

from __future__ import annotations

import argparse
from typing import AbstractSet, Any, Callable, NoReturn, Sequence

from ..errors import SettingsError
from .facts import EITHER, Facts

_SIZES = (
    "--tensor-model-parallel-size",
    "--pipeline-model-parallel-size",
    "--context-parallel-size",
    "--expert-model-parallel-size",
    "--expert-tensor-parallel-size",
    "--num-layers-per-virtual-pipeline-stage",
    "--num-virtual-stages-per-pipeline-rank",
    "--micro-batch-size",
)
_SWITCHES = (
    "--calculate-per-token-loss",
    "--checkpoint-activations",
    "--ddp-average-in-collective",
    "--disable-bias-linear",
    "--no-initialization",
    "--no-overlap-p2p-communication",
    "--overlap-grad-reduce",
    "--overlap-moe-expert-parallel-comm",
    "--overlap-param-gather",
    "--qk-layernorm",
    "--recompute-activations",
    "--untie-embeddings-and-output-weights",
    "--use-checkpoint-args",
)
_WORDS = (
    "--experimental-attention-variant",
    "--hybrid-layer-pattern",
    "--optimizer",
    "--pipeline-model-parallel-layout",
    "--softmax-type",
    "--yaml-cfg",
)
_OUTPUT_DISCARDED = {"layernorm", "moe_act", "mla_up_proj"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"Megatron-LM's {message}")


def _whole_number(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} up, not {text!r:.60}")
        return int(text)

    return read


def _parse(arguments: Sequence[str]) -> Any:
    parser = _Parser(add_help=False, allow_abbrev=False)
    for name in _SIZES:
        parser.add_argument(name, type=_whole_number(1))
    for name in _SWITCHES:
        parser.add_argument(name, action="store_true")
    for name in _WORDS:
        parser.add_argument(name, default="")
    parser.add_argument("--num-experts", type=_whole_number(0), nargs="+", default=[])  # several in Megatron-DeepSpeed
    parser.add_argument("--mtp-num-layers", type=_whole_number(0))
    parser.add_argument("--moe-aux-loss-coeff", type=float, nargs="+", default=[])
    parser.add_argument("--moe-z-loss-coeff", type=float)
    parser.add_argument("--decoupled-lr", type=float)
    parser.add_argument("--moe-router-load-balancing-type", nargs="+", default=["aux_loss"])
    parser.add_argument("--recompute-granularity", choices=["full", "selective"])
    parser.add_argument("--recompute-modules", nargs="*", default=[])
    # A launcher's `--` would hide all that follows it.
    return parser.parse_known_args([argument for argument in arguments if argument != "--"])[0]


def _interleaved(given: Any, stages: int) -> AbstractSet[object]:
    chunks = given.num_virtual_stages_per_pipeline_rank or 1
    if stages > 1 and (given.pipeline_model_parallel_layout or "|" in given.hybrid_layer_pattern):
        return EITHER
    return {stages > 1 and (chunks > 1 or bool(given.num_layers_per_virtual_pipeline_stage))}


def _of_the_run(given: Any) -> Facts:
    selective = given.recompute_activations or given.recompute_granularity == "selective"
    full = given.checkpoint_activations or given.recompute_granularity == "full"
    modules = set(given.recompute_modules if selective else ())
    return {
        "recompute": {"selective" if selective else "full" if full else "none"},
        "recomputes_mlp": {"mlp" in modules},
        "discards_outputs": {not modules.isdisjoint(_OUTPUT_DISCARDED)},
        "overlap_p2p": {not given.no_overlap_p2p_communication},
        "overlap_grad_reduce": {given.overlap_grad_reduce},
        "overlap_param_gather": {given.overlap_param_gather},
        "overlap_experts": {given.overlap_moe_expert_parallel_comm},
        "average_in_collective": {given.ddp_average_in_collective},
        "per_token_loss": {given.calculate_per_token_loss},
        "context_parallel": {(given.context_parallel_size or 1) > 1},
        "initializes": {not given.no_initialization},
        "several_sequences": EITHER if given.micro_batch_size is None else {given.micro_batch_size > 1},
        "embeddings_apart": {given.decoupled_lr is not None or given.optimizer not in ("", "adam", "sgd", "lion")},
    }


def _of_the_model(given: Any) -> Facts:
    stages, shards = given.pipeline_model_parallel_size or 1, given.tensor_model_parallel_size or 1
    experts = any(given.num_experts)
    balancing = zip(given.moe_router_load_balancing_type, given.moe_aux_loss_coeff)
    losses = {kind for kind, weight in balancing if weight and kind.endswith("aux_loss")}
    return {
        "pipeline_stages": {min(stages, 3)},  # 3 stands for more than two
        "interleaved": _interleaved(given, stages),
        "tensor_parallel": {shards > 1},
        "experts": {experts},
        "expert_parallel": {(given.expert_model_parallel_size or 1) > 1},
        "experts_split_otherwise": {experts and given.expert_tensor_parallel_size not in (None, shards)},
        "router_loss": {experts and bool(losses or given.moe_z_loss_coeff)},
        "sequence_router_loss": {experts and "seq_aux_loss" in losses},
        "multi_token": {bool(given.mtp_num_layers) or "/" in given.hybrid_layer_pattern},
        "tied_embedding": {not given.untie_embeddings_and_output_weights},
        "linear_bias": {not given.disable_bias_linear},
        "qk_layernorm": {given.qk_layernorm},
        "attention_sinks": {given.softmax_type == "learnable"},
        "sparse_attention": {given.experimental_attention_variant == "dsa"},
    }


def has_megatrons_options(arguments: Sequence[str]) -> bool:
    own = {*_SIZES, *_SWITCHES, *_WORDS} - {"--optimizer"}  # which many scripts have
    return any(argument.partition("=")[0] in own for argument in arguments)


def facts_of_arguments(arguments: Sequence[str]) -> Facts:
    """Ignores what it does not know, such as a launcher and a script. Raises `SettingsError` for a bad value."""
    given = _parse(arguments)
    if given.yaml_cfg:  # that file replaces all arguments
        return {}
    return {**_of_the_run(given), **({} if given.use_checkpoint_args else _of_the_model(given))}
