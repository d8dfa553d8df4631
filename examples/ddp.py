"""DistributedDataParallel on the digits, with zmqdist as torch's backend.

    zmqdist run -n 2 examples/ddp.py        or        torchrun --nproc-per-node 2 examples/ddp.py

The backend's name is the only mention of zmqdist. Needs torch and scikit-learn.
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch.nn.parallel import DistributedDataParallel

EPOCHS, BATCH, TRAINING_ROWS = 10, 60, 1500


def main():
    dist.init_process_group("zmqdist")
    rank, size = dist.get_rank(), dist.get_world_size()
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)

    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(EPOCHS):
        for start in range(0, TRAINING_ROWS, BATCH):
            own = slice(start + rank, start + BATCH, size)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[own]), labels[own]).backward()
            optimizer.step()

    if rank == 0:
        right = network(images[TRAINING_ROWS:]).argmax(dim=1) == labels[TRAINING_ROWS:]
        print(f"accuracy on {len(right)} unseen digits: {right.float().mean():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
