"""Writes a 500-word tokenizer and random text where the recipe looks for them, so it downloads nothing."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

ASSETS = Path("tests/assets")
WORDS = [f"w{number}" for number in range(500)]


def write_tokenizer(folder):
    vocabulary = {word: number for number, word in enumerate(["<unk>", "<s>", "</s>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))


def write_text(folder):
    generator = random.Random(0)
    documents = ({"text": " ".join(generator.choices(WORDS, k=100))} for _ in range(4096))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "data.json").write_text("".join(f"{json.dumps(document)}\n" for document in documents))


if __name__ == "__main__":
    write_tokenizer(ASSETS / "tokenizer")
    write_text(ASSETS / "c4_test")
