"""TRL's trainers on isoshard and on torch's FSDP2."""

import peft
import pytest
import transformers
from accelerate import ParallelismConfig
from accelerate.utils import enable_fsdp_ram_efficient_loading
from support.post_training import dpo, grpo, saved, sft
from support.trainers import (
    assert_close,
    engine_of,
    llama,
    on_fsdp2,
    on_isoshard,
    options,
    outcome,
)
from transformers.distributed.fsdp import is_fsdp_enabled

pytestmark = pytest.mark.ranks(2, timeout=300)


@pytest.fixture
def base(tmp_path):
    return saved(llama(tie_word_embeddings=True), tmp_path / "base")


@pytest.mark.parametrize(("make", "lora"), [(sft, False), (sft, True), (dpo, False), (grpo, True)])
def test_it_trains_evaluates_saves_and_resumes_as_on_fsdp2(make, lora, base, tmp_path, device):
    def run(name, engine, *, efficient, resume=None):
        if efficient:
            enable_fsdp_ram_efficient_loading()  # as `accelerate launch` does
        common = options(
            tmp_path / name,
            device,
            fsdp=True,
            fsdp_config={"cpu_ram_efficient_loading": efficient},
            optim_args="momentum=0.9",
            eval_strategy="steps",
            eval_steps=3,
            save_strategy="steps",
            save_steps=2,
        )
        adapter = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        transformers.set_seed(0)
        trainer = make(base, common, peft_config=adapter if lora else None)
        assert is_fsdp_enabled() == efficient
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / resume / "checkpoint-2"))
        models = [trainer.model, getattr(trainer, "ref_model", None)]
        assert {engine_of(model) for model in models if model is not None} == {engine}
        return outcome(trainer)

    with on_fsdp2():
        theirs = run("theirs", "torch", efficient=False)
    with on_isoshard():
        assert_close(run("ours", "isoshard", efficient=True), theirs)
    with on_isoshard(stage=2):
        assert_close(run("resumed", "isoshard", efficient=False, resume="ours"), theirs)


@pytest.mark.parametrize(
    ("make", "lora", "first", "second"),
    [
        (sft, False, {"tensor": 2}, {"context": 2}),
        (dpo, True, {"context": 2}, {"tensor": 2, "sequence_parallel": True}),
        (grpo, False, {"context": 2}, {"parallelism_config": ParallelismConfig(tp_size=2)}),
    ],
    ids=["sft", "dpo", "grpo"],
)
def test_layouts_give_the_data_parallel_result(make, lora, first, second, base, tmp_path, device):
    """The second layout resumes from the first. 11 rows end on a short batch."""

    def run(name, layout, resume=None):
        layout = dict(layout)
        common = options(
            tmp_path / name,
            device,
            gradient_accumulation_steps=4 if layout else 2,
            parallelism_config=layout.pop("parallelism_config", None),
            optim="adamw_torch",
            adam_epsilon=0.01,
            eval_strategy="steps",
            eval_steps=3,
            save_strategy="steps",
            save_steps=2,
        )
        adapter = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        with on_isoshard(exact=True, **layout):
            transformers.set_seed(0)
            trainer = make(base, common, 11, peft_config=adapter if lora else None)
            trainer.train(resume_from_checkpoint=resume and str(tmp_path / resume / "checkpoint-2"))
            logs, weights = outcome(trainer, ("loss", "grad_norm", "eval_loss", "num_tokens"))
        # GRPO fills its last evaluated batch, and a resumed SFT or DPO counts tokens anew.
        if make is grpo:
            del logs["eval_loss"]
        return logs | {"num_tokens": logs["num_tokens"][:2]}, weights

    expected = run("data", {})
    run("first", first)
    assert_close(run("second", second, resume="first"), expected, 1e-4)
