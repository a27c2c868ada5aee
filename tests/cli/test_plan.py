import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support.memory import peak_of
from support.parallel import hugging_face

import isoshard
from isoshard.cli import models
from isoshard.cli.llama import Llama
from isoshard.cli.plan import costs, format_size, parse_size
from isoshard.cli.plan.costs import Layout
from isoshard.cli.shapes import SHAPES

# A large model in miniature: a bucket for each block, and a transfer for each matrix.
SHAPE = replace(SHAPES["small"], blocks=6, vocabulary=301)


@pytest.mark.ranks(4, device="cpu")
@pytest.mark.parametrize(
    ("layout", "microbatches", "dtype"),
    [
        (Layout(0, 4, 1), 2, torch.bfloat16),
        (Layout(1, 1, 4), 2, torch.float32),
        (Layout(2, 1, 4), 2, torch.float32),
        (Layout(3, 2, 2), 1, torch.float32),
        (Layout(3, 1, 4), 2, torch.bfloat16),
    ],
    ids=str,
)
def test_figures_match_a_measured_step(layout, microbatches, dtype, monkeypatch, rank):
    sent, send = Counter(), dist.batch_isend_irecv

    def counting(operations):
        for each in operations:
            across = each.peer // layout.shards != rank // layout.shards
            sent[across] += each.tensor.nbytes * (each.op is dist.isend)
        return send(operations)

    monkeypatch.setattr(dist, "batch_isend_irecv", counting)
    monkeypatch.setattr("isoshard.layout.cuts.ALONE_BYTES", 1 << 10)
    monkeypatch.setattr(costs, "DEFAULT_BUCKET_BYTES", 0)
    with torch.device("meta"):
        model = Llama(SHAPE)
    predicted = costs.cost(costs.Buckets.of(model), layout, microbatches, dtype.itemsize)
    with torch.profiler.profile(profile_memory=True) as profile:
        isoshard.shard(
            model,
            mesh=isoshard.mesh(replicate=layout.replicas),
            stage=layout.stage,
            transport="p2p",
            precision=isoshard.Precision(compute=dtype),
            bucket_bytes=0,
        )
        model.to_empty(device="cpu")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(2):
            optimizer.zero_grad()
            sent.clear()
            with isoshard.microbatches(model, torch.zeros(4 * microbatches, 1, 2).long()) as share:
                for micro in share:
                    models.loss(model, micro, built_in=True).backward()
            optimizer.step()
    assert (sent.total(), sent[True]) == (predicted.sent, predicted.sent_across)
    if rank == 0:  # Its shards are the largest.
        state = [(p, p.grad, s["exp_avg"], s["exp_avg_sq"]) for p, s in optimizer.state.items()]
        assert sum(t.to_local().nbytes for t in itertools.chain(*state)) == predicted.state
    assert 0.8 < peak_of(profile) / predicted.memory < 1.05


def test_the_table_says_which_layouts_fit(isoshard_command, capsys):
    assert isoshard_command("plan", "--model", "llama-8b", "--ranks", 32, "--memory", "40GB") == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if " stage " in line[:8]]
    assert [(" ".join(row[:-13]), row[-1]) for row in rows] == [
        ("stage 0", "no"),
        ("stage 1", "no"),
        ("stage 2", "no"),
        ("stage 3, 4 replicas of 8", "yes"),
        ("stage 3, 2 replicas of 16", "yes"),
        ("stage 3", "yes"),
    ]
    assert rows[-1][2:4] == ["4.0", "GB"]  # 8.03e9 × 16 bytes ÷ 32


def test_tied_weights_count_once():
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=50, n_positions=4)
    model = transformers.GPT2LMHeadModel(config)
    cost = costs.cost(costs.Buckets.of(model), Layout(0, 1, 1), 1, 4)
    assert (cost.state, cost.sent) == (16 * model.num_parameters(), 0)


@pytest.mark.ranks(4, device="cpu")
def test_the_state_of_a_pipeline_with_experts_is_what_its_ranks_hold(rank):
    settings = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    model = hugging_face("qwen3_moe", num_hidden_layers=4, vocab_size=24, **settings)()
    absent = costs.absent_parameters(model, 2)[rank // 2]
    buckets = (costs.Buckets.of(model, absent, experts=flag) for flag in (True, False))
    cost, gathering = (costs.cost(each, Layout(3, 1, 2), 1, 4) for each in buckets)
    isoshard.pipeline_parallel(isoshard.expert_parallel(model), mesh=isoshard.mesh(pipeline=2))
    held = [p for p in isoshard.shard(model).parameters() if hasattr(p, "to_local")]
    assert cost.state == gathering.state == 4 * sum(p.to_local().nbytes for p in held)
    assert cost.transit < gathering.transit / 3 and cost.sent < gathering.sent / 3


def test_sizes(isoshard_command):
    assert [parse_size(s) for s in ("80GB", "1.5 gib", "24g")] == [80e9, 3 << 29, 24e9]
    assert [format_size(n) for n in (0, 999, 1500, 80 * 10**9)] == [
        "0 B",
        "999 B",
        "1.5 KB",
        "80.0 GB",
    ]
    assert "such as 80GB" in isoshard_command(
        "plan", "--model", "small", "--ranks", 2, "--memory", 80
    )
