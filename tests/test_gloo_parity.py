"""One script gives the same results on torch.distributed with gloo and on zmqdist."""

import json
import os
import subprocess
import sys

import pytest

SIZE = 3
SCRIPT = """
import json, sys, warnings
from datetime import timedelta
import torch
import torch.distributed as dist

warnings.simplefilter("ignore")
rank, size = int(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=80), size, rank)
seen = {"group": [dist.get_rank(), dist.get_world_size(), dist.get_backend()]}

def own(*shape, dtype=torch.int64):
    numbers = torch.arange(torch.Size(shape).numel()).reshape(shape)
    return (numbers * (rank + 2) % 23 + rank).to(dtype)

def blanks():
    return [torch.zeros(4, dtype=torch.int64) for _ in range(size)]

for name in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
    dist.all_reduce(seen.setdefault(name, own(2, 5)), getattr(dist.ReduceOp, name))
for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8):
    dist.all_reduce(seen.setdefault(str(dtype), own(9000, dtype=dtype)))
dist.broadcast(seen.setdefault("broadcast", own(3, 2)), src=1)
dist.reduce(reduced := own(6), dst=2)
seen["reduce"] = reduced if rank == 2 else None
dist.all_gather(seen.setdefault("all_gather", blanks()), own(4))
dist.all_gather_into_tensor(seen.setdefault("into_tensor", own(2 * size, 3)), own(2, 3))
dist.gather(own(4), seen.setdefault("gather", blanks() if rank == 1 else None), dst=1)
dist.scatter(seen.setdefault("scatter", own(4)), list(own(size, 4)) if rank == 0 else None)
dist.reduce_scatter(seen.setdefault("reduce_scatter", own(4)), list(own(size, 4)))
dist.reduce_scatter_tensor(seen.setdefault("scatter_tensor", own(2)), own(2 * size))
dist.all_to_all_single(seen.setdefault("even", own(2 * size)), own(2 * size))
uneven = seen["uneven"] = own(size * (rank + 1), 2)
dist.all_to_all_single(uneven, own(6, 2), [rank + 1] * size, [1, 2, 3])
dist.monitored_barrier()

work = dist.all_reduce(own(5), async_op=True)
seen["future"] = work.get_future().then(lambda done: done.value()[0] * 2).wait()
seen["work"] = [work.wait(), work.is_completed()]

left, right = (rank - 1) % size, (rank + 1) % size
sending = dist.isend(own(7), right, tag=4)
seen["sender"] = dist.recv(seen.setdefault("recv", own(7)), tag=4)
sending.wait()
ring = seen["ring"] = own(3)
for work in dist.batch_isend_irecv(
    [dist.P2POp(dist.isend, own(3), left), dist.P2POp(dist.irecv, ring, right)]
):
    work.wait()

dist.all_gather_object(seen.setdefault("objects", [None] * size), {"tensor": own(rank)})
dist.broadcast_object_list(seen.setdefault("list", [rank, str(rank)]), src=2)
dist.gather_object([rank], seen.setdefault("gathered", None if rank else [None] * size))
dist.scatter_object_list(seen.setdefault("scattered", [None]), ["a", own(2), None], src=1)
if rank == 0:
    dist.send_object_list([own(2), "text"], dst=2)
elif rank == 2:
    seen["from"] = dist.recv_object_list(seen.setdefault("received", [None, None]), src=0)

pair = dist.new_group([2, 1])
seen["pair"] = [dist.get_rank(pair), dist.get_world_size(pair)]
seen["outside"] = pair == dist.GroupMember.NON_GROUP_MEMBER
seen["returned"] = dist.broadcast(seen.setdefault("in_pair", own(3)), src=2, group=pair)
if rank:
    seen["ranks"] = [dist.get_process_group_ranks(pair), dist.get_global_rank(pair, 0)]
    dist.broadcast(seen.setdefault("group_src", own(3)), group=pair, group_src=0)
alone, everyone = dist.new_subgroups(1)
seen["subgroups"] = [dist.get_process_group_ranks(alone), len(everyone)]

dist.barrier()
dist.destroy_process_group()
seen["initialized"] = dist.is_initialized()
with open(f"{folder}/{rank}.json", "w") as file:
    json.dump(seen, file, default=torch.Tensor.tolist)
"""


@pytest.mark.slow
def test_a_torch_script_needs_only_another_import(tmp_path):
    pytest.importorskip("torch")
    ours = SCRIPT.replace("import torch.distributed as dist", "import zmqdist as dist")
    assert "torch.distributed" not in ours
    scripts = {tmp_path / "zmqdist": ours, tmp_path / "gloo": SCRIPT}
    both = ""  # in one process, so that it imports torch only once
    for folder, script in scripts.items():
        folder.mkdir()
        both += f"exec({script!r}, {{'folder': {str(folder)!r}}})\n"
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", both, str(rank), str(SIZE)], env=env)
        for rank in range(SIZE)
    ]
    try:
        assert [rank.wait(90) for rank in ranks] == [0] * SIZE
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    for rank in range(SIZE):
        found, expected = (json.loads((each / f"{rank}.json").read_text()) for each in scripts)
        assert found == expected
