"""Client libraries, a load tool and an evaluation harness, each with its defaults, against a real process.

A real model gives the typed answers and the scores. It is too small to choose a tool, so the loops run
against a scripted one.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from servers import END, KEY, launched
from tiny_checkpoints import load_or_skip, write_scripted

CLIENTS = Path(sys.prefix, "clients", "bin")
PROGRAMS = Path(__file__).with_name("client_programs.py")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CLIENTS.exists(), reason="the clients are not installed: see the Makefile"),
]

CALL = ["?", "[THINK]", "Look it up.", "[/THINK]", "<tool_call>", '\n{"name": "weather", "arguments": {"ci']
CALL += ['ty": "Oslo"}}\n', "</tool_call>", END]
ANSWER = ["!", "Wet", " again.", END]
# The answer comes only if the reasoning, the call and its result have all come back.
LOOPING = (
    "{{ tools | tojson }}{% for each in messages %}<|start|>{{ each | tojson }}<|end|>{% endfor %}<|start|>"
    "{% set turn = messages[-2] if messages[1:] else {} %}"
    "{{ '!' if messages[-1].content == 'Rain' and turn.reasoning_content == 'Look it up.' "
    "and turn.tool_calls[0].function.arguments == {'city': 'Oslo'} "
    "and turn.tool_calls[0].id == messages[-1].tool_call_id else '?' }}"
)
OFFERING = "{% if tools %}<|im_start|>system\nYou may call: {{ tools | tojson }}<|im_end|>\n{% endif %}"
QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "Zürich, or 東京"]),
    ("Two plus two makes", ["four", "five."]),
    ("<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\n", ["Yes.", "No"]),
    ("It rained, and it rained. " * 30 + "The streets were", ["wet", "dry as a bone"]),
]


@pytest.fixture(scope="module")
def looping(tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("looping"), CALL, ANSWER, max_position_embeddings=4096)
    (folder / "chat_template.jinja").write_text(LOOPING)
    with launched(folder, "--engine xla --max-batch 1") as server:
        server.wait_until_healthy()
        yield server


@pytest.fixture(scope="module")
def smol_folder(tmp_path_factory):
    """SmolLM2, with a template that takes tools."""
    import huggingface_hub

    template = load_or_skip(SMOL, "float32").tokenizer.template.source
    folder = tmp_path_factory.mktemp("smol")
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(huggingface_hub.hf_hub_download(SMOL, name), folder / name)
    (folder / "model.safetensors").symlink_to(huggingface_hub.hf_hub_download(SMOL, "model.safetensors"))
    (folder / "chat_template.jinja").write_text(OFFERING + template)
    return folder


@pytest.fixture(scope="module")
def smol(smol_folder):
    with launched(
        smol_folder, "--engine xla --dtype float32 --max-batch 2 --context 512 --prefill-chunk 128"
    ) as server:
        server.wait_until_healthy()
        yield server


@pytest.fixture
def run(tmp_path):
    def run(server, program, *arguments):
        """Nothing is inherited that could lead a client to another host, and tracing is off."""
        environment = {
            "PATH": os.defpath,
            "HOME": str(tmp_path),
            "OPENAI_BASE_URL": str(server.url),
            "ANTHROPIC_BASE_URL": str(server.url.join("/")),
            **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], KEY),
            **dict.fromkeys(
                ["OPENAI_AGENTS_DISABLE_TRACING", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1"
            ),
        }
        command = [CLIENTS / program, *map(str, arguments)]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=1200
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize(
    "client", ["openai_chat", "openai_responses", "agents", "pydantic_ai", "anthropic", "langchain"]
)
def test_a_typed_answer(run, smol, client):
    result = json.loads(run(smol, "python", PROGRAMS, f"{client}_typed"))["result"]
    assert result in [{"sky": sky, "is_windy": windy} for sky in ("wet", "dry") for windy in (True, False)]


@pytest.mark.parametrize(
    "client",
    [
        "openai_responses",
        "agents",
        "agents_streamed",
        "pydantic_ai_chat",
        "pydantic_ai_responses",
        "pydantic_ai_messages",
        "anthropic",
    ],
)
def test_a_tool_loop(run, looping, client):
    assert json.loads(run(looping, "python", PROGRAMS, f"{client}_loop")) == {
        "result": "Wet again.",
        "asked": ["Oslo"],
    }


@pytest.mark.parametrize("route", [None, "/v1/completions", "/v1/responses"])
def test_guidellm_completes_a_run(run, smol, smol_folder, tmp_path, route):
    backend = f"kind=openai_http,target={smol.url.join('/')},api_key={KEY}"
    options = {
        "--backend": backend + (f",request_format={route}" if route else ""),
        "--tokenizer": f"kind=huggingface_auto,model={smol_folder}",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "--profile": "kind=synchronous",
        "--constraint": "kind=max_requests,count=3",
        "--output": "kind=json,path=report.json",
    }
    run(smol, "guidellm", "run", *(word for option in options.items() for word in option))
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert [each["output_tokens"] for each in requests["successful"]] == [8] * 3 and not requests["errored"]


def test_lm_eval_scores_as_it_does_with_transformers(run, smol, smol_folder, tmp_path):
    rows = [json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))

    def scores(kind, arguments):
        options = f"--tasks local.yaml --device cpu --log_samples --output_path {kind}".split()
        run(smol, "lm_eval", "--model", kind, "--model_args", arguments, *options)
        [samples] = (tmp_path / kind).rglob("samples_*.jsonl")
        found = [
            pair for line in samples.read_text().splitlines() for pair in json.loads(line)["filtered_resps"]
        ]
        return [float(score) for score, _ in found], [is_greedy for _, is_greedy in found]

    served = scores(
        "local-completions", f"model=tiny,base_url={smol.url}/completions,tokenizer={smol_folder}"
    )
    reference = scores("hf", f"pretrained={smol_folder},dtype=float32")
    assert len(reference[0]) == sum(len(choices) for _, choices in QUESTIONS)
    assert served == (pytest.approx(reference[0], abs=5e-4), reference[1])
