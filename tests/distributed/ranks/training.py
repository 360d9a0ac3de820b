"""Trains a small network on one global batch, and prints its losses: FIRST LAST [CHECKPOINT]."""

import json
import sys

from uopc import GlobalCounters, Tensor, distributed, jit, nn

first, last, *checkpoint = int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
Tensor.manual_seed(distributed.rank())  # DataParallel has to make the models equal.
model = [nn.Conv2d(1, 4, 3), Tensor.tanh, distributed.BatchNorm(4), lambda x: x.flatten(1)]
model.append(nn.Linear(4 * 6 * 6, 3))
adam = nn.optim.Adam(nn.state.get_parameters(model), lr=0.01)
optimizer = distributed.DataParallel(adam, bucket_bytes=100, max_grad_norm=0.5)
schedule = nn.optim.CosineAnnealingLR(optimizer, 12)
Tensor.manual_seed(9)
state = {"model": model, "adam": optimizer, "lr": schedule, "random": nn.state.random_state()}
if first:
    nn.state.load_state_dict(state, distributed.safe_load(checkpoint[0]))


@Tensor.train()
def step():
    images, labels = Tensor.randn(12, 1, 8, 8), Tensor.randint(12, high=3)
    loss = distributed.shard(images).sequential(model).cross_entropy(distributed.shard(labels))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    return distributed.all_reduce(loss.detach(), "mean")


jitted, losses = jit(step), []
for number in range(first, last):
    compiled = GlobalCounters.compile_count
    losses.append((step if number == 1 else jitted)().item())
    assert number < first + 3 or GlobalCounters.compile_count == compiled
if checkpoint and not first:
    distributed.safe_save(nn.state.get_state_dict(state), checkpoint[0])
if distributed.rank() == 0:
    print(json.dumps([*losses, *model[2].running_var.tolist()]))
