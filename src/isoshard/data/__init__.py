"""From files of text, chats or tokens to batches. Only corpus.py and cache.py import torch."""
