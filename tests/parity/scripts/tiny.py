"""What the scripts here would download: a small language model, its tokenizer, and some text."""

import sys

BUG = "--bug" in sys.argv  # Each script then makes the mistake that its docstring names.
WORDS = "the a cat dog bird sees hears likes follows and then runs sleeps".split()  # noqa: SIM905
TEXTS = [" ".join(WORDS[(i * j + i // 3) % 13] for j in range(3 + i % 7)) for i in range(64)]


def tokenizer():
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(["<pad>", "<end>", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>"
    )


def language_model():
    import transformers

    transformers.set_seed(0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32, "vocab_size": 15}
    config = transformers.GPT2Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=1)
    return transformers.GPT2LMHeadModel(config)


def classifier():
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, intermediate_size=32, vocab_size=15)
    return transformers.BertForSequenceClassification(config)
