"""Frozen 4-bit weights under trained adapters."""

import copy
import gc

import peft
import pytest
import torch
from support.parity import both_transports, whole
from torch import nn

import isoshard

WIDTH = 128


def nf4_layer():
    from torchao.quantization import to_nf4

    layer = nn.Linear(WIDTH, WIDTH)
    layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 64, 16), requires_grad=False)
    return layer


def bitsandbytes_layer(**options):
    nn4 = pytest.importorskip("bitsandbytes").nn
    layer = nn4.Linear4bit(WIDTH, WIDTH, quant_type="nf4", **options)
    layer.support_avx512bf16_for_cpu = False  # a kernel for inference, which rounds differently
    return layer.to(torch.get_default_device())


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.base = layer.requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        assert type(self.base.weight).__name__ in ("NF4Tensor", "Params4bit")
        return torch.tanh(self.base(x) + self.up(self.down(x)))


def build(make, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(Block(make()) for _ in range(3)))


MAKERS = {
    "nf4": nf4_layer,
    "bitsandbytes": bitsandbytes_layer,
    "stored as bf16": lambda: bitsandbytes_layer(
        compress_statistics=False, quant_storage=torch.bfloat16
    ),
}


@pytest.mark.ranks(2)
@both_transports
def test_the_base_is_sharded_and_training_is_exact(transport, rank, tmp_path):
    torch.manual_seed(5)
    batches = torch.randn(3, 4, WIDTH)
    for name, make in MAKERS.items():
        options = {"transport": transport, "exact": True, "bucket_bytes": 0}
        plain, model = build(make), isoshard.shard(build(make, rank), **options)
        assert model[0].base.weight.to_local().nbytes == WIDTH * WIDTH // 2 // 2
        for each in plain, model:
            optimizer = torch.optim.SGD([p for p in each.parameters() if p.requires_grad], lr=0.1)
            for _ in range(2):
                with isoshard.microbatches(each, batches) as share:
                    for batch in share:
                        each(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        assert torch.equal(whole(model[0].down.weight), plain[0].down.weight), name
        isoshard.save(tmp_path, model)
        other = isoshard.shard(build(make, 7), stage=0)
        isoshard.load(tmp_path, other)
        for each in other, copy.deepcopy(model), model.float():
            assert torch.equal(each.eval()(batches), plain(batches)), name


@pytest.mark.ranks(2)
def test_nf4_weights_are_freed_until_backward():
    def live_codes():
        tensors = (each for each in gc.get_objects() if type(each).__name__ == "NF4Tensor")
        return sum(1 for _ in tensors)

    model = isoshard.shard(build(nf4_layer), transport="collective", bucket_bytes=0)
    before = live_codes()
    loss = model(torch.ones(WIDTH, requires_grad=True)).sum()
    assert live_codes() == before
    loss.backward()


@pytest.mark.ranks(2)
def test_refusals(rank, tmp_path):
    model = build(nf4_layer)
    before, weight = list(model.state_dict()), model[0].base.weight
    with pytest.raises(RuntimeError, match="Ranks differ"):
        isoshard.shard(model, stage=rank)
    assert model[0].base.weight is weight
    assert list(model.state_dict()) == before

    config = peft.LoraConfig(target_modules=["base"])
    model = isoshard.shard(peft.get_peft_model(build(bitsandbytes_layer), config))
    for call in model.merge_adapter, lambda: isoshard.export(tmp_path, model):
        with pytest.raises(TypeError, match=r"weight`, which is quantized.*adapter alone"):
            call()
    isoshard.export(tmp_path, model, adapter="default")
    peft.PeftModel.from_pretrained(build(bitsandbytes_layer), tmp_path)
