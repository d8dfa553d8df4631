"""K-means with the rows shared out among the ranks.

    zmqdist run -n 4 examples/kmeans.py [points.npy] [--clusters K] [--output labels.npy]

Without a file it clusters scikit-learn's handwritten digits. The first K rows are the start.
"""

import argparse
import os
import sys

import numpy as np

import zmqdist as dist


def load(path, clusters):
    if path is None:
        try:
            from sklearn.datasets import load_digits
        except ImportError:
            sys.exit("the digits need scikit-learn: pip install '.[examples]', or name a .npy file")
        points = load_digits().data
    else:
        try:
            with open(path, "rb") as file:
                if file.read(6) != b"\x93NUMPY":
                    sys.exit(
                        f"{path} is not a .npy file; convert a CSV with np.loadtxt and np.save"
                    )
            points = np.load(path)
        except (OSError, ValueError, EOFError) as error:
            sys.exit(f"cannot read {path} as a .npy file: {error}")
    if not isinstance(points, np.ndarray) or points.ndim != 2 or points.dtype.kind not in "biuf":
        sys.exit(f"{path} must hold one 2-D array of numbers, with a row for each point")
    if not np.isfinite(points).all():
        sys.exit(f"{path} holds NaN or infinite values")
    if not 1 <= clusters <= len(points):
        sys.exit(f"--clusters must be from 1 to the number of points, {len(points)}")
    # Far from the origin, `nearest` would lose the distances in rounding. A shift keeps them all.
    points = points.astype(np.float64)
    return points - np.median(points, axis=0)


def check_output(path):
    """Before the work, so that its result is not lost."""
    path = path if path.endswith(".npy") else f"{path}.npy"  # as np.save names it
    existed = os.path.lexists(path)
    try:
        open(path, "ab").close()
    except OSError as error:
        sys.exit(f"cannot write {path}: {error.strerror}")
    if not existed:
        os.remove(path)


def nearest(points, centres):
    return ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)


def cluster(own, centres, most_steps):
    """Lloyd's algorithm. Returns this rank's labels and the number of steps; moves `centres`."""
    labels = nearest(own, centres)
    for step in range(1, most_steps + 1):  # noqa: B007
        sums = np.zeros_like(centres)
        np.add.at(sums, labels, own)
        counts = np.bincount(labels, minlength=len(centres))
        dist.all_reduce(sums)
        dist.all_reduce(counts)
        used = counts > 0  # an empty cluster keeps its centre
        centres[used] = sums[used] / counts[used, None]

        previous, labels = labels, nearest(own, centres)
        moved = np.array((labels != previous).sum())
        dist.all_reduce(moved)
        if not moved:
            break
    return labels, step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="a .npy file with a row for each point")
    parser.add_argument("--clusters", type=int, default=10)
    parser.add_argument("--output", help="save the labels to this .npy file")
    arguments = parser.parse_args()

    dist.init_process_group()
    rank, size = dist.get_rank(), dist.get_world_size()

    if rank == 0 and arguments.output:
        check_output(arguments.output)
    points = load(arguments.file, arguments.clusters) if rank == 0 else None
    shape = dist.broadcast_value(points.shape if rank == 0 else None)
    points = points if rank == 0 else np.empty(shape)
    dist.broadcast(points, src=0)

    shares = np.array_split(points, size)
    centres = points[: arguments.clusters].copy()
    own_labels, steps = cluster(shares[rank], centres, most_steps=300)

    pieces = [np.empty(len(share), own_labels.dtype) for share in shares]
    dist.all_gather(pieces, own_labels)
    labels = np.concatenate(pieces)

    if rank == 0:
        inertia = ((points - centres[labels]) ** 2).sum()
        print(f"{len(points)} points on {size} ranks, {steps} steps, inertia {inertia:.3f}")
        print("cluster sizes:", *np.bincount(labels, minlength=len(centres)))
        for transport, used in dist.transport_stats().items():
            print(f"{transport}: {used['calls']} calls, {used['bytes']:,} bytes")
        if arguments.output:
            np.save(arguments.output, labels)


if __name__ == "__main__":
    main()
