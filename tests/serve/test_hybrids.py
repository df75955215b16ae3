"""A model with recurrent layers is served as transformers would run it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import launched
from tiny_checkpoints import CONFIG, TOKENIZER_CONFIG, byte_tokenizer, write_json

REASON = "the comparison needs the `reference` extra: torch and transformers"


@pytest.mark.slow
def test_clients_at_once_get_transformers_greedy_text(tmp_path):
    torch, transformers = (pytest.importorskip(name, reason=REASON) for name in ("torch", "transformers"))
    sizes = {key: value for key, value in CONFIG.items() if key != "model_type"}
    torch.manual_seed(0)
    config = transformers.Lfm2Config(**sizes, full_attn_idxs=[0], initializer_range=0.2)
    theirs, tokenizer = transformers.Lfm2ForCausalLM(config).eval(), byte_tokenizer()
    with torch.no_grad():
        theirs.lm_head.weight[94:] = 0  # so that it writes ASCII
    theirs.save_pretrained(tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "tokenizer_config.json", TOKENIZER_CONFIG)

    prompts = ["Once upon a time. " * 5 + ending for ending in ("A", "Bee", "Sea, and more", "D")]
    with launched(tmp_path, "--max-batch 2 --page-size 16") as server, ThreadPoolExecutor(4) as threads:
        server.wait_until_healthy()
        replies = list(threads.map(lambda text: server.complete(text, max_tokens=20, temperature=0), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = tokenizer.encode(prompt).ids
        tokens = theirs.generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False)[0, len(ids) :]
        assert reply.choices[0].text == tokenizer.decode(tokens.tolist())
