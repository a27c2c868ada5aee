"""Write chats.jsonl and held-out.jsonl, in which the assistant answers like a pirate.

python examples/make_chats.py

docs/train.md has the command that fine-tunes a model on them.
"""

import json
from pathlib import Path

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Spain": "Madrid",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Greece": "Athens",
}
OPPOSITES = {
    "hot": "cold",
    "up": "down",
    "day": "night",
    "wet": "dry",
    "fast": "slow",
    "rich": "poor",
    "old": "young",
    "full": "empty",
}
YOUNG = {
    "dog": "puppy",
    "cat": "kitten",
    "cow": "calf",
    "sheep": "lamb",
    "horse": "foal",
    "duck": "duckling",
    "bear": "cub",
    "frog": "tadpole",
}
QUESTIONS = [
    ("What is the capital of {}?", "The capital of {} be {}", CAPITALS),
    ("What is the opposite of {}?", "The opposite of {} be {}", OPPOSITES),
    ("What is a young {} called?", "A young {} be a {}", YOUNG),
]


def chat(question: str, answer: str) -> str:
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": f"Ahoy! {answer}, matey."},
    ]
    return json.dumps({"messages": messages}) + "\n"


chats = [
    chat(question.format(subject), answer.format(subject, fact))
    for question, answer, facts in QUESTIONS
    for subject, fact in facts.items()
]
Path("held-out.jsonl").write_text("".join(chats[::8]))
del chats[::8]
Path("chats.jsonl").write_text("".join(chats))
