"""Other libraries' functions on sharded modules: torch's, peft's and transformers'."""

import copy
import itertools

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from support.parity import both_transports, whole
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.device_mesh import init_device_mesh

import isoshard
from isoshard.runtime.errors import MismatchError


def stage_module(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 6))


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 18, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))


def shard_blocks(model, **options):
    blocks = [m for m in model.modules() if type(m).__name__ == "LlamaDecoderLayer"]
    for module in *blocks, model:
        isoshard.fully_shard(module, **options)
    return model


class Stage(pipelining.PipelineStage):
    def _get_init_p2p_neighbors_ops(self):
        """At the turn of a V, torch 2.11 sends to its own rank, which Gloo can't."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.peer != dist.get_rank()]


@pytest.mark.ranks(4)
def test_torchs_pipeline_schedules(device):
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("pp", "dp"))
    place, share = mesh["pp"].get_local_rank(), mesh["dp"].get_local_rank()
    torch.manual_seed(9)
    batch = torch.randn(2, 8, 6)
    schedules = [
        (pipelining.Schedule1F1B, [place]),
        (pipelining.ScheduleInterleaved1F1B, [place, place + 2]),
        (pipelining.ScheduleInterleavedZeroBubble, [place, place + 2]),
        (pipelining.ScheduleZBVZeroBubble, [place, 3 - place]),
    ]
    ways = [
        (isoshard.fully_shard, {"transport": "collective"}),
        (isoshard.fully_shard, {"reshard_after_forward": False}),
        (isoshard.replicate, {}),
    ]
    for (kind, mine), (apply, options) in itertools.product(schedules, ways):
        count = 2 * len(mine)
        plain = nn.Sequential(*map(stage_module, range(count)))
        parts = nn.ModuleList(map(stage_module, mine))
        for part in parts:
            apply(part[0], mesh=mesh["dp"], **options)
            apply(part, mesh=mesh["dp"], **options)
        parts, group = copy.deepcopy(parts), mesh["pp"].get_group()
        stages = [
            Stage(part, index, count, device, group=group)
            for part, index in zip(parts, mine, strict=True)
        ]
        schedule = kind(stages if count > 2 else stages[0], 4, loss_fn=nn.functional.mse_loss)
        optimizers = [torch.optim.SGD(each.parameters(), lr=1) for each in (plain, parts)]
        for _ in range(2):
            nn.functional.mse_loss(plain(batch), batch).backward()
            schedule.step(*[batch[share]] * (0 in mine), target=batch[share])
            torch.testing.assert_close(
                [whole(param.grad) for param in parts.parameters()],
                [param.grad for index in mine for param in plain[index].parameters()],
            )
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize(("async_op", "reshard"), [(False, True), (True, False)])
def test_finalize_backward_leaves_whole_gradients(sync, async_op, reshard, rank):
    plain, model = stage_module(0), isoshard.fully_shard(stage_module(0), transport="p2p")
    batch = torch.arange(24.0).view(2, 2, 6) / 24
    model.set_requires_gradient_sync(sync)
    model.set_reshard_after_backward(reshard)
    model.finalize_backward()  # with nothing to do
    for micro in batch[rank]:
        model(micro).sum().backward()
    model.set_requires_gradient_sync(True)
    model.set_reshard_after_backward(True)
    handle = model.finalize_backward(async_op=async_op)
    assert handle.wait() is None if async_op else handle is None
    (plain(batch).sum() / 2).backward()
    if rank == 0:  # alone, so reading `.grad` can't be what reduces it
        expected = plain[0].weight.grad.chunk(2)[0]
        torch.testing.assert_close(model[0].weight.grad.to_local(), expected)


class Encoder(nn.Sequential):
    def _encode(self, x):
        return nn.functional.linear(x, self[0].weight)[:, [0, 1, 2, 3, 4]]


@pytest.mark.ranks(2)
def test_torchs_other_functions():
    plain, x = stage_module(0).bfloat16(), torch.ones(2, 6)
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16)
    model = isoshard.fully_shard(Encoder(*stage_module(0)), mp_policy=policy)
    fsdp.share_comm_ctx([model, isoshard.fully_shard(stage_module(1))])
    fsdp.register_fsdp_forward_method(model, "_encode")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model._encode(x.T)
    assert torch.equal(model._encode(x), x.bfloat16() @ plain[0].weight.T)
    with pytest.raises(AttributeError, match="FSDPMemTracker"), FSDPMemTracker(model):
        pass


@pytest.mark.ranks(2)
def test_peft_merges_and_unmerges():
    def adapted(config):
        return peft.get_peft_model(llama(), copy.deepcopy(config))

    common = {"r": 3, "target_modules": ["q_proj", "down_proj", "embed_tokens"]}
    configs = [
        peft.LoraConfig(**common, init_lora_weights=False),
        peft.LoraConfig(**common, init_lora_weights=False, use_dora=True),
        peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False),
    ]
    ways = [shard_blocks, lambda model: isoshard.shard(model, transport="collective")]
    tokens = torch.tensor([[3, 4, 5]])
    for config, shard in itertools.product(configs, ways):
        plain, model = adapted(config), shard(adapted(config))
        for method, options in [
            ("merge_adapter", {}),
            ("unmerge_adapter", {}),
            ("merge_adapter", {"safe_merge": True}),
            ("unmerge_adapter", {}),
            ("merge_and_unload", {}),
        ]:
            for each in plain, model:
                getattr(each, method)(**options)
            torch.testing.assert_close(
                isoshard.full_state_dict(model), plain.state_dict(), check_device=False
            )
            torch.testing.assert_close(model(tokens).logits, plain(tokens).logits)


@pytest.mark.ranks(2)
@both_transports
def test_ranks_generate_their_own_lengths(transport, rank):
    def generate(model):
        count = 2 + 3 * rank
        return model.generate(torch.tensor([[5, 6]]), max_new_tokens=count, min_new_tokens=count)

    plain, tokens = llama(), torch.tensor([[3, 4, 5]])
    assert torch.equal(generate(shard_blocks(llama(), transport=transport)), generate(plain))
    model = isoshard.shard(llama(), transport=transport, bucket_bytes=0)
    with isoshard.gathered(model):
        assert torch.equal(generate(model), generate(plain))
        model(tokens, labels=tokens).loss.backward()  # still reduced
    plain(tokens, labels=tokens).loss.backward()
    torch.testing.assert_close(
        [whole(param.grad) for param in model.parameters()],
        [param.grad for param in plain.parameters()],
    )
    mlp, x = model.model.layers[0].mlp, torch.ones(16)
    with isoshard.gathered(model.model.layers[0]):
        if rank:
            assert torch.equal(mlp(x), plain.model.layers[0].mlp(x))
    with pytest.raises(MismatchError), isoshard.gathered(model.lm_head):
        if rank:
            model(tokens)  # its blocks are not gathered
