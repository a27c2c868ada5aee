"""Sharding state and its transfers. It works on tensors, and knows nothing of modules."""
