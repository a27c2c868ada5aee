"""TRL's trainers on isoshard, beside torch's FSDP2 and one plain process."""

import peft
import pytest
import torch
import transformers
import trl
from accelerate import ParallelismConfig
from accelerate.utils import enable_fsdp_ram_efficient_loading
from support.post_training import dataset, dpo, grpo, saved, sft
from support.trainers import (
    alone,
    assert_close,
    engine_of,
    examples,
    llama,
    mixtral,
    on_fsdp2,
    on_isoshard,
    options,
    outcome,
)
from transformers.distributed.fsdp import is_fsdp_enabled

from isoshard.runtime.errors import ExactnessWarning

pytestmark = pytest.mark.ranks(2, timeout=300)


@pytest.fixture
def base(tmp_path):
    return saved(llama(tie_word_embeddings=True), tmp_path / "base")


@pytest.mark.parametrize(("make", "lora"), [(dpo, False), (grpo, True)])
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


class Scripted(trl.GRPOTrainer):
    """Its completions need no random numbers, which a plain run would draw in another order."""

    def _generate_single_turn(self, prompt_ids, images, *args):
        rows = enumerate(prompt_ids)
        return [[2 + (t + i % 2) % 20 for t in ids[i % 2 :]] + [1] for i, ids in rows], None, None


def scripted_grpo(base, common, rows, **extra):
    """With rows for one long epoch, since a plain run shuffles later ones in another way."""
    return grpo(base, common, 2 * rows, Scripted, **extra)


class Stop(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = True


def plain_trainer(base, common, rows, peft_config):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    config = transformers.TrainingArguments(**common)
    return transformers.Trainer(model, config, None, examples(rows), examples(5))


LAYOUTS = (
    {"parallelism_config": ParallelismConfig(tp_size=2)},
    {"experts": True, "exact": True},
    {"context": 2},
    {"tensor": 2, "sequence_parallel": True},
)


@pytest.mark.parametrize(
    ("make", "lora"),
    [(plain_trainer, False), (sft, False), (dpo, True), (scripted_grpo, False)],
    ids=["trainer", "sft", "dpo", "grpo"],
)
def test_every_layout_steps_as_one_process_does(make, lora, rank, tmp_path, device):
    """Each resumes from the one before. An epoch's second step is a batch of one row."""

    def trainer_for(name, device, steps, **more):
        more |= {"max_steps": len(LAYOUTS), "gradient_accumulation_steps": steps}
        more |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps"}
        more |= {"save_steps": 1, "max_grad_norm": 100, "optim_args": "momentum=0.9"}
        adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        common = options(tmp_path / name, device, **more)
        return make(base, common, 5, peft_config=adapter if lora else None)

    base = saved(mixtral(), tmp_path / "base")
    # GRPO evaluates whole groups on every rank, and so repeats some.
    keys = ["loss", "grad_norm"] if make is scripted_grpo else ["loss", "grad_norm", "eval_loss"]
    with alone():
        trainer = trainer_for(f"plain-{rank}", torch.device("cpu"), 2)
        trainer.train()
        expected = outcome(trainer, keys)
    for step, layout in enumerate(map(dict, LAYOUTS)):
        config = layout.pop("parallelism_config", None)
        with on_isoshard(**layout):
            steps = 1 if "experts" in layout else 2
            trainer = trainer_for("ours", device, steps, parallelism_config=config)
            trainer.add_callback(Stop)
            trainer.train(resume_from_checkpoint=step > 0)
            found = outcome(trainer, keys)
    assert_close(found, expected, 1e-4)


def test_peers_sample_as_data_parallel_ranks_do(base, tmp_path, device):
    def run(name, steps, **layout):
        with on_isoshard(exact=True, **layout):
            common = options(
                tmp_path / name, device, gradient_accumulation_steps=steps, max_steps=1
            )
            trainer = grpo(base, common)
            trainer.train()
            return outcome(trainer, ("loss", "grad_norm", "num_tokens"))

    assert_close(run("tensor", 4, tensor=2), run("data", 2))


def test_random_rewards_are_named(base, tmp_path, device):
    def reward(completions, **_):
        return torch.rand(len(completions)).tolist()

    with on_isoshard(exact=True), pytest.warns(ExactnessWarning, match="reward function drew"):
        common = options(tmp_path, device, max_steps=1, num_generations=2, max_completion_length=2)
        trl.GRPOTrainer(base, reward, trl.GRPOConfig(**common), dataset("prompt")).train()
