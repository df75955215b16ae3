"""Loading by name, from a stand-in for the hub on this machine."""

import http.server
import json
import threading
from hashlib import sha256

import huggingface_hub
import pytest
from tiny_adapters import write_adapter
from tiny_checkpoints import END, write_checkpoint, write_json

COMMIT = "a" * 40

OUTCOMES = """
    import json, time, warnings
    from jax_mpk.models import CheckpointError, load, load_abstract

    time.sleep = lambda seconds: pauses.append(seconds)  # the hub's client waits between its attempts

    def outcome(name):
        pauses.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                result = (load_abstract if name == "quantised" else load)("test/" + name).stop_tokens
            except CheckpointError as error:
                result = str(error)
        said = " ".join(str(each.message) for each in caught if "test/" in str(each.message))
        return {{"result": result, "warning": said, "waited": sum(pauses)}}

    pauses = []
    print(json.dumps({{name: outcome(name) for name in {names!r}}}))
"""


@pytest.fixture
def hub(tmp_path):
    """Serves test/NAME from tmp_path/served/NAME. test/NAME-503 answers 503 for each file that it lacks."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.startswith("/api/models/"):
                return self.list_files(tmp_path / "served" / self.path.split("/")[4])
            name = self.path.split("/")[2]
            file = tmp_path / "served" / name / self.path.split("/", 5)[-1]
            body = file.read_bytes() if file.is_file() else b""
            if file.is_file():
                status, header = 200, ("ETag", f'"{sha256(body).hexdigest()}"')
            elif name.startswith("gated"):
                status, header = 403, ("X-Error-Code", "GatedRepo")
            elif name[-3:].isdigit():
                status, header = int(name[-3:]), ("X-Error-Message", "Not now")
            else:
                status, header = (
                    404,
                    (
                        "X-Error-Code",
                        "EntryNotFound" if (tmp_path / "served" / name).exists() else "RepoNotFound",
                    ),
                )
            self.send_response(status)
            self.send_header(*header)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def list_files(self, folder):
            files = [
                {"type": "file", "path": each.name, "size": 1, "oid": COMMIT} for each in folder.glob("*")
            ]
            self.send_response(200 if files else 404)
            self.end_headers()
            self.wfile.write(json.dumps(files).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write_as_downloaded(cache, name):
    """As `hf download` leaves a model: with no record of the files that it does not have."""
    write_checkpoint(cache / f"models--test--{name}/snapshots/{COMMIT}", shards=2)
    (references := cache / f"models--test--{name}/refs").mkdir()
    (references / "main").write_text(COMMIT)


def test_the_hub_online_failing_and_offline(hub, tmp_path, run_python):
    home, downloaded = tmp_path / "home", ["old-503", "old-429", "old-500", "gated-since"]
    for name in ("open", "quantised", "adapted", "new-503", "old-503"):
        write_checkpoint(tmp_path / "served" / name, shards=2)
    write_json(
        tmp_path / "served/quantised/hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4_AWQ"}}
    )
    others = ["adapted", "adapter", "gguf"]
    for name in others[:2]:
        folder = write_adapter(tmp_path / "served" / name, base_model_name_or_path="test/open")
        write_json(folder / "generation_config.json", {"eos_token_id": 7})
    (tmp_path / "served/gguf").mkdir()
    write_json(tmp_path / "served/gguf/tiny-Q4_K_M.gguf", {})
    for name in downloaded:
        write_as_downloaded(home / "hub", name)

    def outcomes(*names, offline):
        environment = {"HF_ENDPOINT": hub, "HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_TOKEN": ""}
        environment |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": 1, "HF_HUB_OFFLINE": offline}
        return json.loads(run_python(OUTCOMES.format(names=names), **environment))

    online = outcomes("open", "gated", "absent", "quantised", "new-503", *others, *downloaded, offline=0)
    assert online["open"] == {"result": [END], "warning": "", "waited": 0}
    assert "is gated: accept its terms at https://huggingface.co/test/gated" in online["gated"]["result"]
    assert "neither a folder nor a model" in online["absent"]["result"]
    assert "quantised with NVFP4" in online["quantised"]["result"]
    assert online["adapted"] == online["adapter"] == {"result": [7, END], "warning": "", "waited": 0}
    assert "is a GGUF model (see tiny-Q4_K_M.gguf)" in online["gguf"]["result"]
    assert "the hub answered 503" in online["new-503"]["result"]  # it may have the file, so none is guessed
    for name in downloaded:
        assert online[name]["result"] == [END]
        assert "only the files on this computer" in online[name]["warning"]
    assert "answered 503" in online["old-503"]["warning"]
    if int(huggingface_hub.__version__.split(".")[0]) >= 2:  # older clients try again whatever they are asked
        assert online["old-503"]["waited"] == 0

    offline = outcomes("open", "absent", "quantised", "adapted", "adapter", "old-503", offline=1)
    assert offline["open"] == offline["old-503"] == online["open"]
    assert "cannot be reached" in offline["absent"]["result"]
    assert "quantised with NVFP4" in offline["quantised"]["result"]
    assert offline["adapted"] == offline["adapter"] == online["adapter"]


def test_a_template_for_tools_is_downloaded_from_its_folder(hub, tmp_path, run_python):
    write_checkpoint(served := tmp_path / "served/named")
    (served / "additional_chat_templates").mkdir()
    (served / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    program = """
        from jax_mpk.models import Tokenizer
        from jax_mpk.models.loading.files import Files

        print(Tokenizer.read(Files("test/named")).template.render([], {"tools": [1]}))
    """
    environment = {"HF_ENDPOINT": hub, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path / "hub", "HF_TOKEN": ""}
    environment |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": 1, "HF_HUB_OFFLINE": 0}
    assert run_python(program, **environment).strip() == "[1]"
