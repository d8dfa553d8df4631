"""How many nearest neighbours should vote on a handwritten digit? A process pool finds out.

    python examples/neighbours.py [--workers N]

The data are the 1,797 images from the UCI repository that come with scikit-learn. Each image is
classified by the others. The workers read one shared copy, and write into one shared array.
"""

import argparse
import sys

import numpy as np

import zmqdist as dist
from zmqdist.futures import ProcessPoolExecutor

try:
    from sklearn.datasets import load_digits
except ImportError:
    sys.exit("the digits need scikit-learn: pip install '.[examples]'")

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--workers", type=int, help="one for each core unless given")
workers = parser.parse_args().workers
if workers is not None and workers < 1:
    parser.error("--workers must be 1 or more")

VOTERS = [1, 3, 5, 9, 15]
images, labels = dist.share(load_digits(return_X_y=True))


def find_neighbours(index):
    distances = ((images - images[index]) ** 2).sum(axis=1)
    distances[index] = np.inf
    neighbours[index] = np.argsort(distances, kind="stable")[: max(VOTERS)]


def count_right(voters):
    votes = [np.bincount(row).argmax() for row in labels[neighbours[:, :voters]]]
    return int((votes == labels).sum())


with ProcessPoolExecutor(workers) as pool:
    neighbours = pool.shared_empty((len(images), max(VOTERS)), int)
    list(pool.map(find_neighbours, range(len(images))))
    for voters, right in zip(VOTERS, pool.map(count_right, VOTERS), strict=True):
        print(f"{voters:2} neighbours: {right} of {len(images)} right")
