"""Random combinations of meshes, stages, checkpointing, freezing and per-rank control flow.

For a longer sweep: `PYTHONPATH=tests python tests/parallel/test_combinations.py FIRST LAST`.
"""

import random
import sys

import pytest
from support.parallel import PLAN, Transformer, assert_gradients, tokens, twins
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import isoshard


class Wandering(Transformer):
    def __init__(self):
        super().__init__(heads=4, kv_heads=4, blocks=3)

    def forward(self, batch, order, reentrant):
        x = self.embed(batch).requires_grad_()  # or a reentrant checkpoint would get no gradient
        for block in (self.blocks[index] for index in order):
            if reentrant is None:
                x = block(x, self.rate)
            else:
                x = checkpoint(block, x, self.rate * 1, use_reentrant=reentrant)
        return F.cross_entropy(self.head(x).flatten(0, 1), batch.roll(1).flatten())


def convert(model, draw):
    sizes = dict.fromkeys(("replicate", "shard", "context", "tensor"), 1)
    for axis in draw.choices(list(sizes), k=2):
        sizes[axis] *= 2
    mesh, sequence = isoshard.mesh(**sizes), draw.random() < 0.5
    if sizes["tensor"] > 1:
        isoshard.tensor_parallel(model, mesh=mesh, plan=PLAN, sequence_parallel=sequence)
    if sizes["context"] > 1:
        isoshard.context_parallel(model, mesh=mesh)
    shared = ["shared"] * (mesh.device_type == "cpu")
    options = {"stage": draw.randrange(4), "bucket_bytes": draw.choice([0, 8000, 1 << 20])}
    options["transport"] = draw.choice(["collective", "p2p", *shared])
    isoshard.shard(model, mesh=mesh, **options)
    splits_tokens = sizes["context"] > 1 or (sizes["tensor"] > 1 and sequence)
    return splits_tokens, f"{sizes}, {options}, {sequence=}"


def run(seed):
    draw, (model, plain) = random.Random(seed), twins(Wandering)
    splits_tokens, layout = convert(model, draw)
    reentrant = draw.choice([None, False, True])

    def item(number):
        order = draw.choices(range(3), k=draw.randrange(4))
        if splits_tokens:  # they are split before the first block and joined after the last
            order = [0, *[1] * draw.randrange(3), 2]
        return tokens(number, draw.choice([1, 2, 7, 8])), order, reentrant

    for step in range(2):
        trained = [draw.random() < 0.7 for _ in plain.parameters()]
        items = [item(number) for number in range(draw.randrange(1, 6))]
        for each in model, plain:
            each.zero_grad()
            for param, flag in zip(each.parameters(), trained, strict=True):
                param.requires_grad_(flag)
            with isoshard.microbatches(each, items) as share:
                for arguments in share:
                    each(*arguments).backward()
        try:
            assert_gradients(model, plain)
        except AssertionError as error:
            error.add_note(f"{seed=}, {step=}, {layout}, {reentrant=}")
            raise


def sweep(first, last):
    for seed in range(first, last):
        run(seed)


@pytest.mark.ranks(4)
def test_a_combination_gives_the_gradients_of_one_process():
    sweep(0, 6)


if __name__ == "__main__":
    isoshard.spawn(sweep, 4, *map(int, sys.argv[1:]))
