"""A script that drops a batch in each step, which stock ZeRO-2 applies all the same. It saves often, and runs long."""

import sys

import deepspeed
import torch

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # stand-in: on the CPU it would compile C++
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(4, 1)
config = {
    "train_batch_size": 1,
    "gradient_clipping": 0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100, "allgather_bucket_size": 100},
    "zero_allow_untested_optimizer": True,
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
try:
    for _ in range(1000):
        engine.backward(engine(torch.ones(4)).sum())
        engine.zero_grad()
        engine.backward(engine(torch.ones(4)).sum())
        engine.step()
        engine.save_checkpoint("checkpoints")
        torch.save(model.state_dict(), "model.pt")
finally:
    open("finished", "w").close()
