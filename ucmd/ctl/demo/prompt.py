"""A long document and a question about it."""

from typing import Any

_QUESTION = "\nWhat does shelf 1 hold?"
_GOODS = ("lamps", "ropes", "maps", "kettles", "boots", "candles", "spoons")


def long_prompt(tokenizer: Any, tokens: int) -> list[int]:
    """Exactly `tokens` tokens, in the model's chat format if it has one."""
    lines = (
        f"Shelf {shelf} holds {shelf * 37 % 89 + 2} {_GOODS[shelf % len(_GOODS)]}.\n"
        for shelf in range(1, tokens // 4 + 2)
    )
    text = "".join(lines) + _QUESTION
    if tokenizer.chat_template:
        turn = {"role": "user", "content": text}
        text = tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
    document, question, reply_header = text.rpartition(_QUESTION)
    head = tokenizer.encode(document, add_special_tokens=not tokenizer.chat_template)
    tail = tokenizer.encode(question + reply_header, add_special_tokens=False)
    return list(head[: max(tokens - len(tail), 0)] + tail)[-tokens:]
