"""Tensor-parallel decoding of a small bfloat16 transformer, one token at a time.

Each of two ranks has half of every layer's heads and hidden units, so a layer has two all_reduces.
"""

import time
from functools import partial

import zmqdist
from bench.timing import in_turns, replay

LAYERS, WIDTH, HEADS, TOKENS = 6, 512, 8, 16
ROUNDS = 61


def register_null_backend(torch):
    """One that does nothing, to show what torch.distributed itself costs."""

    class Done(torch.distributed.Work):
        def wait(self, timeout=None):
            return True

    class Null(torch.distributed.ProcessGroup):
        def allreduce(self, tensors, opts=None):
            return Done()

        def barrier(self, opts=None):
            return Done()

    torch.distributed.Backend.register_backend(
        "null", lambda store, rank, size, timeout: Null(rank, size), devices=["cpu"]
    )


def token_times():
    import torch
    import torch.distributed as dist
    from torch.nn import functional

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    dist.init_process_group("zmqdist")
    rank, size, gloo = dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo")
    register_null_backend(torch)
    null = dist.new_group(backend="null")

    torch.manual_seed(0)
    shapes = [(WIDTH, WIDTH)] * 4 + [(4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
    whole = [[(torch.randn(s) / s[1] ** 0.5).bfloat16() for s in shapes] for _ in range(LAYERS)]
    split_axes = (0, 0, 0, 1, 0, 1)
    shard = [
        [w.chunk(size, axis)[rank].contiguous() for w, axis in zip(layer, split_axes, strict=True)]
        for layer in whole
    ]
    prompt = torch.randn(TOKENS, 1, WIDTH).bfloat16()

    def decode(layers, all_reduce):
        heads = len(layers[0][0]) * HEADS // WIDTH
        cache = torch.empty(LAYERS, 2, heads, TOKENS, WIDTH // HEADS, dtype=torch.bfloat16)
        for position, x in enumerate(prompt):
            for (keys, values), (*qkv, out, up, down) in zip(cache, layers, strict=True):
                normed = functional.rms_norm(x, [WIDTH])
                q, k, v = (functional.linear(normed, w).view(heads, -1) for w in qkv)
                keys[:, position], values[:, position] = k, v
                seen = keys[:, : position + 1], values[:, : position + 1]
                attended = functional.scaled_dot_product_attention(q[:, None], *seen)
                all_reduce(y := functional.linear(attended.reshape(1, -1), out))
                x = x + y
                hidden = functional.gelu(functional.linear(functional.rms_norm(x, [WIDTH]), up))
                all_reduce(y := functional.linear(hidden, down))
                x = x + y
        return x

    ways = {
        "zmqdist": dist.all_reduce,
        "gloo": lambda tensor: dist.all_reduce(tensor, group=gloo),
        "zmqdist.all_reduce": zmqdist.all_reduce,
        "barrier only": lambda tensor: zmqdist.barrier(),
        "null backend": lambda tensor: dist.all_reduce(tensor, group=null),
        "no communication": lambda tensor: None,
    }
    expected = decode(whole, ways["no communication"])
    for name in ("zmqdist", "gloo", "zmqdist.all_reduce"):
        torch.testing.assert_close(decode(shard, ways[name]), expected, atol=0.15, rtol=0.05)

    def seconds(all_reduce):
        decode(shard, all_reduce)  # or the way that comes after gloo would seem slower
        dist.barrier()
        start = time.perf_counter()
        decode(shard, all_reduce)
        dist.barrier()
        return (time.perf_counter() - start) / TOKENS

    samples = in_turns({name: partial(seconds, way) for name, way in ways.items()}, ROUNDS)
    dist.destroy_process_group()
    return samples


def test_decoding(race, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    samples = zmqdist.launch(token_times, 2)[0]
    row = f"a token: {LAYERS} layers of width {WIDTH}, 2 ranks"
    race("decoding", row, replay(samples), rounds=ROUNDS)
