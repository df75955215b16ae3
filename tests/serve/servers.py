"""Real server processes on loopback, and the checkpoint whose replies the tests know."""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families
from tiny_checkpoints import byte_tokenizer, write_scripted

KEY = "sesame"
ORIGIN = "http://localhost:3000"
CONTEXT = 2**14
END = "<|end|>"
FINAL = "<|start|>assistant<|channel|>final<|message|>"
LONG = random.Random(0).randbytes(30_000).hex()  # a token that repeats itself takes minutes to add
FLOOD = {"prompt": "@", "max_tokens": 200}  # more than a socket's buffers hold
ENDLESS = {"prompt": "&", "max_tokens": CONTEXT}
HELLO = [{"role": "user", "content": "hello"}]
SKY = {
    "type": "object",
    "properties": {"sky": {"enum": ["wet", "dry"]}},
    "required": ["sky"],
    "additionalProperties": False,
}

# A reply is chosen by the prompt's last token, which the template takes from the variable `cue`.
SCRIPTS = [
    [":", "Hello", ", wor", "ld ", "Ã", "©", END],  # the two bytes of é
    ["#", "<thi", "nk>\nHm", "m.\n</th", "ink>", "\n\nFour", END],
    ["<think>", "\nWell", "</think>", "Five", END],
    ["$", "[THINK]", "So", "[/THINK]", "Six", END],
    [
        "%",
        "Looking.\n<tool_",
        'call>\n{"name": "weather", "argu',
        'ments": {"city": "Oslo"}}\n</tool_call',
        '>\n<tool_call>{"name": "time"}</tool_call>',
        END,
    ],
    ["^", '<tool_call>{"name": oops}</tool_call>', END],
    ["*", '<tool_call>{"name": "date"}</tool_call>', END],
    ["t", "<|channel|>analysis<|mess", "age|>Hm.<|e", f"nd|>{FINAL}Sev", "en!", END],  # after "assistant"
    ["@", LONG, LONG],
    ["&", "&"],
    ["=", '<tool_call>{"name": "time", "arguments": {"zone": "UT', END],
    ["+", "Left", "<|pad|>", "Right", END],
    ["~", "Fine", "Broken"],
]
TEMPLATE = (
    "{% if quote %}{{ raise_exception({'messages': messages, 'tools': tools} | tojson) }}{% endif %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ note }}"
    "{% for message in messages %}<|start|>{{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}<|end|>{% endfor %}"
    "<|start|>{{ cue or ':' }}"
)


def write_conversing(folder):
    write_scripted(folder, *SCRIPTS, damaged=["Broken"], max_position_embeddings=CONTEXT)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def cue(text, **more):
    return {"extra_body": {"chat_template_kwargs": {"cue": text, **more}}}


THINKING = cue(
    "$"
)  # with a grammar and no script to follow, the model might open reasoning and never close it


def ids(text):
    return byte_tokenizer().encode(text).ids


def quoted(message):
    """What the template saw, from the refusal that the variable `quote` asks of it."""
    return json.loads(message.partition("(")[2].removesuffix(")."))


def events_of(response):
    """Those of a stream whose events are named."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    events = []
    for text in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def eventually(holds):
    """The deadline only keeps a fault from hanging the run."""
    deadline = time.monotonic() + 300
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.url = httpx.URL(process.stdout.readline().strip())
        assert self.url.host == "127.0.0.1", self.log
        options = {"trust_env": False, "timeout": 300}
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url.join("/"), headers=headers, **options)
        transport = openai.DefaultHttpxClient(**options)
        self.client = openai.OpenAI(base_url=str(self.url), api_key=KEY, max_retries=0, http_client=transport)

    @property
    def log(self):
        return self._log.read_text()

    def wait_until_healthy(self):
        eventually(lambda: self.process.poll() is not None or self.http.get("/health").status_code == 200)
        assert self.process.poll() is None, self.log

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(**{"model": "tiny", "messages": messages} | options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="tiny", prompt=prompt, **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(each.value for each in samples if (each.name, each.labels) == (f"jax_mpk_{name}", labels))

    def wait_for(self, **metrics):
        eventually(lambda: all(self.metric(name) == value for name, value in metrics.items()))

    def post_unread(self, path="/v1/completions", **fields):
        """Sends a request. Nothing is read of its answer, and closing the socket hangs up."""
        body = json.dumps(fields).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
        connection = socket.create_connection((self.url.host, self.url.port))
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        return connection


@contextlib.contextmanager
def launched(folder, flags):
    command = [sys.executable, "-m", "jax_mpk.cli", "serve", "-m", folder, "--name", "tiny", "--port", "0"]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_MPK_API_KEY": KEY}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [*command, *flags.split()], env=environment, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        try:
            server = Server(process, Path(log.name))
            with server.http, server.client:
                yield server
            assert "Traceback" not in server.log, server.log
        finally:
            process.kill()
