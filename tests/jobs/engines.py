"""Build the engine that a `Config` describes, and do to it what scripts do."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from ds_gradfix.verify.fixtures.deepspeed.data_parallel import zero

from .reference import RATE, normalised
from .spread_layers import peers_halves

ROWS = 3
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp16 dynamic": torch.float16}
PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "loss_scale": 64}},
    "fp16 dynamic": {"fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 2, "hysteresis": 1}},
}


def tensor_parallel_groups():
    rank, world = dist.get_rank(), dist.get_world_size()
    alone = [dist.new_group([each]) for each in range(world)][rank]
    return SimpleNamespace(
        get_data_parallel_group=lambda: alone,
        get_data_parallel_world_size=lambda: 1,
        get_data_parallel_rank=lambda: 0,
        get_model_parallel_group=lambda: dist.group.WORLD,
        get_model_parallel_world_size=lambda: world,
        get_model_parallel_rank=lambda: rank,
    )


def _sequence_parallel_groups():
    from deepspeed.runtime.sequence_parallel import parallel_state_sp

    if parallel_state_sp._SEQUENCE_PARALLEL_GROUP is None:
        parallel_state_sp.initialize_sequence_parallel(dist.get_world_size())
    return parallel_state_sp


def _parameter_groups(trained, spread):
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    return split({"params": trained, "name": "all"}) if spread == "experts" else trained


def _prepare_for_muon(network, settings):
    from deepspeed.runtime.zero.muon import original_muon

    torch._dynamo.config.disable = True  # each rank would compile the update
    original_muon.zeropower_via_newtonschulz5 = original_muon.zeropower_via_gram_newtonschulz = normalised
    settings["optimizer"] = {"type": "Muon", "params": {"lr": RATE, "momentum": 0.0, "torch_adam": True}}
    for parameter in network.parameters():
        if parameter.dim() == 1:  # it would be Adam's
            parameter.requires_grad_(False)


class EditingSGD(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
            gradient = parameter.grad._values() if parameter.grad.is_sparse else parameter.grad
            gradient.nan_to_num_(0.0, 0.0, 0.0).div_(2)
        return super().step(closure)


def build_critic(accumulation, is_frozen, device):
    """An engine that multiplies its input by one."""
    import deepspeed

    network = torch.nn.Linear(1, 1, bias=False, device=device).requires_grad_(not is_frozen)
    torch.nn.init.ones_(network.weight)
    settings = {"gradient_accumulation_steps": accumulation, "train_micro_batch_size_per_gpu": 1}
    if is_frozen:
        return deepspeed.initialize(model=network, config=settings)[0]
    settings.update(zero(1), zero_allow_untested_optimizer=True)
    return deepspeed.initialize(model=network, optimizer=torch.optim.SGD(network.parameters(), 0), config=settings)[0]


def build_engine(network, config, accumulation):
    """Returns the optimizer that the script made too, which DeepSpeed wraps."""
    import deepspeed

    spread = network.model.spread if hasattr(network, "spread") else ""
    deepspeed.utils.groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None  # as in a new process
    options = {
        "reduce_bucket_size": config.bucket,
        "overlap_comm": config.overlap,
        "contiguous_gradients": config.contiguous,
        "reduce_scatter": config.reduce_scatter,
        "stage3_param_persistence_threshold": 1000 * config.persistent,
        "stage3_prefetch_bucket_size": config.bucket - 10,
        **({"stage3_use_all_reduce_for_fetch_params": True} if config.fetch_by_all_reduce else {}),
        **({"zero_hpz_partition_size": config.ranks} if config.hpz else {}),
    }
    autocast = config.autocast and {"enabled": True, "dtype": str(DTYPES[config.autocast])[len("torch.") :]}
    settings = {
        **zero(config.stage, config.offload, **options),
        **PRECISIONS[config.precision],
        **({"data_types": {"grad_accum_dtype": "fp32"}} if config.fp32_sums else {}),
        **({"bf16": {"enabled": True, "immediate_grad_update": True}} if config.immediate else {}),
        **({"torch_autocast": autocast} if autocast else {}),
        **({"tensor_parallel": {"autotp_size": config.ranks}} if spread == "autotp" else {}),
        "gradient_predivide_factor": config.predivide,
        "gradient_clipping": config.clipping * config.loss_factor,
        "gradient_accumulation_steps": accumulation,
        "train_micro_batch_size_per_gpu": ROWS,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    mpu = tensor_parallel_groups() if config.tensor_parallel else None
    mpu = _sequence_parallel_groups() if config.sequence_parallel else mpu
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad or config.optimizes_frozen]
    kind = EditingSGD if config.edits_gradients else torch.optim.SGD
    optimizer = None if config.muon else kind(_parameter_groups(trained, spread), lr=RATE, weight_decay=config.decay)
    if config.muon:
        _prepare_for_muon(network, settings)
    engine = deepspeed.initialize(
        model=network, optimizer=optimizer, model_parameters=trained, config=settings, mpu=mpu
    )[0]
    if "first_dataloader_check" in vars(engine):  # AutoTP compares the ranks' inputs, which before 0.18.0 needs a GPU
        engine.first_dataloader_check.remove()
    for parameter in network.parameters() if config.fetch_by_all_reduce else ():
        used = max(0, parameter.ds_numel - len(parameter.ds_tensor) * dist.get_rank(parameter.ds_process_group))
        parameter.ds_tensor.data[used:] = 1  # the padding is uninitialised memory
    return engine, engine.basic_optimizer


def weights_of(engine):
    """ZeRO-3's are read from the shards, since gathering them would change what it has cached."""
    parameters = list(engine.module.parameters())
    if engine.zero_optimization_stage() < 3:
        own = [parameter.detach().clone() for parameter in parameters]
        return own + (peers_halves(engine.module.spread) if hasattr(engine.module, "spread") else [])
    shards = [parameter.ds_tensor.detach() for parameter in parameters]
    group = parameters[0].ds_process_group
    everyone = [torch.cat(shards).float() for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, everyone[0].clone(), group)
    pieces = zip(*(flat.split([len(shard) for shard in shards]) for flat in everyone))
    return [torch.cat(parts)[: p.ds_numel].view(p.ds_shape) for p, parts in zip(parameters, pieces)]


def clear(way, engine, inner_optimizer):
    module = engine.module
    if way == "module in place":
        module.zero_grad(set_to_none=False)
    elif way == "layers":
        for layer in module.children():
            layer.zero_grad()
    elif way.startswith("hand"):
        for parameter in module.parameters():
            if way == "hand" or parameter.grad is not None:
                parameter.grad = None
    else:
        owners = {"engine": engine, "optimizer": engine.optimizer, "inner optimizer": inner_optimizer, "module": module}
        owners[way].zero_grad()


def overwrite(parameters):
    """As `load_state_dict` does."""
    import deepspeed

    with deepspeed.zero.GatheredParameters(parameters, modifier_rank=0), torch.no_grad():
        for parameter in parameters:
            parameter.copy_(-parameter)


def put_weights(module, way, change):
    """`change` takes a parameter's name and values. Returns the values from before, by name."""
    import deepspeed

    parameters = dict(module.named_parameters())
    with deepspeed.zero.GatheredParameters(list(parameters.values()), modifier_rank=0), torch.no_grad():
        before = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        new = {name: change(name, values) for name, values in before.items()}
        if way == "state dict":
            module.load_state_dict(new, strict=False)
        for name, parameter in parameters.items():
            if way == "rebinding":
                parameter.data = new[name]
            elif way != "state dict":
                (parameter.data if way == "through data" else parameter).copy_(new[name])
    return before


def halve_gradients(engine):
    from deepspeed import utils

    for parameter in filter(lambda each: each.requires_grad, engine.module.parameters()):
        if hasattr(parameter, "ds_tensor"):
            utils.safe_set_local_grad(parameter, utils.safe_get_local_grad(parameter) / 2)
        else:
            utils.safe_set_full_grad(parameter, utils.safe_get_full_grad(parameter) / 2)


def join_a_new_process_group(path):
    import deepspeed

    rank, world, backend = dist.get_rank(), dist.get_world_size(), dist.get_backend()
    dist.barrier()
    dist.destroy_process_group()
    deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None
    dist.init_process_group(backend, store=dist.FileStore(path, world), rank=rank, world_size=world)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False)
