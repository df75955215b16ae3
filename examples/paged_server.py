"""Requests join and leave a batch that shares one pool of cache pages. The kernel is compiled once."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

import jax_mpk
from jax_mpk.models import abstract_model, with_random_weights

ROWS, PAGE_SIZE, PAGES_A_ROW, POOL = 3, 8, 4, 8
IDLE_PAGE = 0  # where a row without a request writes

sizes: Any = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "vocab_size": 200,
    "head_dim": 16,
}
model = with_random_weights(abstract_model("qwen2.5-7b", "float32", num_attention_heads=8, **sizes))
weights, structure = jax.tree.flatten(model)


def decode_step(weights: Any, cache: Any, tokens: Any, lengths: Any, table: Any) -> tuple[jax.Array, Any]:
    """With a table, the model writes `pool.at[page, :, offset].set(new)` and reads `pool[table]`."""
    logits, cache = jax.tree.unflatten(structure, weights)(tokens[:, None], lengths, cache, table)
    return logits[:, 0].argmax(-1), cache


@dataclass
class Request:
    text: list[int]  # the prompt, and then what is generated
    final_length: int
    fed: int = 0
    pages: list[int] = field(default_factory=list)


def serve(waiting: deque[Request]) -> None:
    step = jax.jit(jax_mpk.megakernel(decode_step), donate_argnums=1)
    pool, free = model.empty_cache(POOL, PAGE_SIZE), list(range(IDLE_PAGE + 1, POOL))
    running: dict[int, Request] = {}
    while waiting or running:
        for row in range(ROWS):
            if row not in running and waiting and waiting[0].final_length <= len(free) * PAGE_SIZE:
                request = running[row] = waiting.popleft()
                request.pages = [free.pop() for _ in range(0, request.final_length, PAGE_SIZE)]
                print(f"A request joins row {row}, with pages {request.pages}.")

        tokens, lengths = np.zeros((2, ROWS), np.int32)
        table = np.full((ROWS, PAGES_A_ROW), IDLE_PAGE, np.int32)
        for row, request in running.items():
            tokens[row], lengths[row] = request.text[request.fed], request.fed
            table[row, : len(request.pages)] = request.pages
        chosen, pool = step(weights, pool, tokens, lengths, table)

        for row, request in list(running.items()):
            request.fed += 1
            if request.fed == len(request.text):  # the prompt is behind it
                request.text.append(chosen.tolist()[row])
            if len(request.text) == request.final_length:
                free += running.pop(row).pages
                print(f"Row {row} is done: {request.text}")
    jax_mpk.check()


def alone_under_xla(prompt: list[int], final_length: int) -> list[int]:
    step, cache, text = jax.jit(decode_step), model.empty_cache(1, PAGES_A_ROW * PAGE_SIZE), list(prompt)
    for position in range(final_length - 1):
        chosen, cache = step(weights, cache, np.array([text[position]]), np.array([position]), None)
        text += chosen.tolist() if position + 1 == len(text) else []
    return text


jax.config.update("jax_default_matmul_precision", "highest")  # for the comparison with XLA
orders = [([1, 2, 3], 20), ([4], 6), ([5, 6, 7, 8, 9], 12), ([10, 11], 30), ([12], 9), ([13, 14], 16)]
requests = [Request(list(prompt), final_length) for prompt, final_length in orders]
serve(deque(requests))
assert [request.text for request in requests] == [alone_under_xla(*order) for order in orders]
print("Each request matches XLA on its own, with a contiguous cache.")
