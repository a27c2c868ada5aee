"""Context parallelism: each rank holds and computes some of a sequence's tokens."""

from isoshard.parallel.context.convert import check, context_parallel
from isoshard.parallel.context.operations import SplitTensor, token_losses, tokenwise

__all__ = ["SplitTensor", "check", "context_parallel", "token_losses", "tokenwise"]
