"""One rank under torchrun and `EAGERLAYOUT=1`. Arguments: the device, the backend, and what to train with."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import eagerlayout
from tests.lazy import hidden, pending
from tests.networks import classifier, images, loss_of
from tests.support import CLOSE, assert_same

STEPS = 3


def shard(model, device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=mesh)
    return model


WRAPPERS = {
    "ddp": lambda model, device: DistributedDataParallel(model),
    "ddp_bucket_views": lambda model, device: DistributedDataParallel(model, gradient_as_bucket_view=True),
    "sync_batch_norm": lambda model, device: DistributedDataParallel(
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    ),
    "fsdp": shard,
}


def train(name, device):
    torch.manual_seed(0)
    model = WRAPPERS[name](classifier(device), device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    torch.manual_seed(dist.get_rank())
    scores = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(model.train(), device).backward()
        optimizer.step()
        with torch.no_grad():
            scores.append(model.eval()(images(device)))
    return scores, [t.to_local() if isinstance(t, DTensor) else t for t in model.state_dict().values()]


def communicate(device):
    torch.manual_seed(dist.get_rank())
    summed, sent = hidden(device), pending(device)
    readers = summed * 2, sent * 2
    work = dist.all_reduce(summed, async_op=True)
    dist.broadcast(sent, 0)
    gathered = [pending(device) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, hidden(device))
    work.wait()
    return readers, summed * 2, sent * 2, gathered


def main(device, backend, *names):
    if device == "cuda":
        torch.cuda.set_device(0)
        torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group(backend)
    assert_same(communicate(device), eagerlayout.disable(communicate)(device))
    for name in names:
        want = eagerlayout.disable(train)(name, device)
        eagerlayout.reset_stats()
        assert_same(train(name, device), want, **CLOSE)
        stats = eagerlayout.stats()
        assert stats.hidden_convs == 6 * STEPS, (name, stats)
        assert stats.launches > 0 or device == "cpu", (name, stats)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
