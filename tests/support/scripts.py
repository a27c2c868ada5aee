"""Scripts in the styles of tutorials, each of which is correct unless it is given `--bug`."""

from pathlib import Path

import isoshard
from isoshard.parity.runs import Script

FOLDER = Path(__file__).parents[1] / "parity" / "scripts"
# The cause of each one's planted bug, and something that the report must say of the correct one.
SCRIPTS = {
    "ddp_cuda": ("same-data", "Gloo for NCCL"),
    "vision_amp": ("scaled", "CPU autocast for CUDA autocast"),
    "fsdp2_bf16": ("local-clip", "Run in fp32 too"),
    "fixed_global_batch": ("unsynchronised", "torch.compile ran eagerly"),
    "tensor_parallel": ("seeds", "a CPU mesh"),
    "accelerate_classifier": ("unsynchronised", "batches of 6, for the script's 3"),
    "accelerate_stream": ("divided", "batches of 12, for the script's 6"),
    "trainer_language_model": ("weighting", "dropout was off"),
    "trl_sft": ("unsynchronised", "use_cpu=True"),
    "lightning_autoencoder": ("same-data", "Lightning with accelerator='cpu'"),
}


def check(name, *, bug, **options):
    script = Script(str(FOLDER / f"{name}.py"), ("--bug",) * bug)
    return isoshard.check(script, device="cpu", **options)
