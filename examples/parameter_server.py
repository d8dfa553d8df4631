"""Trainers send batches of digits through a model whose parameters live on a server.

    zmqdist run -n 3 examples/parameter_server.py

Rank 0 serves; the others train. Needs torch and scikit-learn.
"""

import os

import torch
from sklearn.datasets import load_digits

from zmqdist import autograd, rpc
from zmqdist.optim import DistributedOptimizer

EPOCHS, BATCH, TRAINING_ROWS = 10, 50, 1500

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


def parameter_rrefs():
    return [rpc.RRef(parameter) for parameter in model.parameters()]


def forward(images):
    # With copies, another trainer's step cannot change a weight that this backward pass needs.
    weights = {name: parameter.clone() for name, parameter in model.named_parameters()}
    hidden = torch.nn.functional.linear(images, weights["0.weight"], weights["0.bias"]).relu()
    return torch.nn.functional.linear(hidden, weights["2.weight"], weights["2.bias"])


def train(images, labels):
    optimizer = DistributedOptimizer(
        torch.optim.SGD, rpc.rpc_sync("server", parameter_rrefs), lr=0.2
    )
    for _ in range(EPOCHS):
        for batch, expected in zip(images.split(BATCH), labels.split(BATCH), strict=True):
            with autograd.context() as context_id:
                scores = rpc.rpc_sync("server", forward, args=(batch,))
                loss = torch.nn.functional.cross_entropy(scores, expected)
                autograd.backward(context_id, [loss])
                optimizer.step(context_id)


def main():
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if size < 2:
        raise SystemExit("this needs a server and a trainer: zmqdist run -n 3 " + __file__)
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)

    rpc.init_rpc(f"trainer{rank}" if rank else "server")
    if rank:
        own = slice(rank - 1, TRAINING_ROWS, size - 1)
        train(images[own], labels[own])
    rpc.shutdown()  # the server works in here until the trainers are done

    if rank == 0:
        right = model(images[TRAINING_ROWS:]).argmax(dim=1) == labels[TRAINING_ROWS:]
        print(f"accuracy on {len(right)} unseen digits: {right.float().mean():.3f}")


if __name__ == "__main__":
    main()
