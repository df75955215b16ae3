import json
import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support.harnesses import build
from support.tiers import slow, slow_but_for
from tiny_adapters import write_adapter
from tiny_checkpoints import CONFIG, write_checkpoint, write_json, write_scripted
from tiny_drafts import write_draft, write_target
from typer.testing import CliRunner

import jax_mpk
from jax_mpk import Engine
from jax_mpk.cli import app, cuda_advice, terminal
from jax_mpk.generation import Chat, generate
from jax_mpk.models import SHAPES, load
from jax_mpk.models.quantisation.cache_dtypes import KV_CACHE_DTYPES

COMMANDS = ["generate", "chat", "serve", "train-draft", "bench", "explain", "profile", "doctor"]
generate_and_chat = pytest.mark.parametrize(
    "command", slow_but_for([["generate", "-"], ["chat"]], [["generate", "-"]])
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("cli") / "tiny [bold] model")


def run(*arguments, stdin=None, status=0):
    result = CliRunner().invoke(
        app, [str(argument) for argument in arguments], input=stdin, catch_exceptions=False
    )
    assert result.exit_code == status, result.stderr
    return result


def run_in_shell(line, *arguments):
    command = ["sh", "-c", f'"$0" -m jax_mpk.cli {line}', sys.executable, *arguments]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_version():
    assert run("--version").stdout == f"jax-mpk {jax_mpk.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(command):
    assert command in run("--help").stdout
    assert f"jax-mpk {command}" in run(command, "--help").stdout.split("Examples:")[1]


def test_help_does_not_wait_for_jax(run_python):
    assert run_python("import sys, jax_mpk.cli; print('jax' in sys.modules)") == "False"


@pytest.mark.parametrize("engine", slow_but_for(["xla", "mpk"], ["mpk"]))
def test_generate_prints_only_the_new_text(folder, engine):
    result = run(
        "generate", "--model", folder, "--max-tokens", 12, "--temperature", 0, "--engine", engine, "hi"
    )
    assert result.stdout == generate(load(folder), "hi", max_tokens=12, engine="xla").text + "\n"
    for part in (f"engine {engine}", "back end", "compile", "tokens/s", "GB/s"):
        assert part in result.stderr


@generate_and_chat
def test_an_adapter_is_applied_to_the_model_or_else_to_its_own_base(folder, command, tmp_path):
    def text(*flags):
        return run(*command, *flags, "-n", 8, "--engine", "xla", stdin="hi").stdout

    moved = write_adapter(tmp_path / "moved", base_model_name_or_path="./gone")
    named = write_adapter(tmp_path / "named", base_model_name_or_path=str(folder))
    expected = generate(load(named), "hi", max_tokens=8, engine="xla").text + "\n"
    assert text("-m", folder, "--adapter", moved) == text("--adapter", named) == text("-m", named) == expected
    assert text("-m", folder) != expected


@pytest.mark.slow
def test_explain_and_bench_take_an_adapter(folder, tmp_path):
    adapter = write_adapter(tmp_path, base_model_name_or_path=str(folder))
    plain, adapted = (
        run("explain", *flags, "--json").stdout for flags in (["-m", folder], ["--adapter", adapter])
    )
    assert json.loads(adapted)["bytes_read"] > json.loads(plain)["bytes_read"]
    assert "parity holds" in run("bench", "--adapter", adapter, "--steps", 2, "--repeats", 1).stderr


def test_generate_passes_every_option_on(folder):
    options = {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "seed": 3, "max_tokens": 20, "engine": "xla"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    result = run("generate", "-m", folder, "--raw", "--dtype", "float16", *flags, "-", stdin="\ufeffpiped é")
    assert result.stdout == generate(load(folder, "float16"), "piped é", raw=True, **options).text + "\n"
    assert "float16" in result.stderr


@generate_and_chat
def test_min_p_penalties_and_stop_strings_are_passed_on(folder, command):
    options = {"min_p": 0.2, "repetition_penalty": 1.7, "presence_penalty": -1.5, "frequency_penalty": 0.5}
    options |= {"seed": 3, "max_tokens": 40, "engine": "xla"}
    whole = generate(load(folder), "hi", **options).text
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    result = run(*command, "-m", folder, *flags, "--stop", "never", f"--stop={whole[30:34]}", stdin="hi")
    assert result.stdout == whole[:30] + "\n"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["generate", "chat"])
def test_quantising_and_speculating(folder, command):
    expected = generate(load(folder, quantize="int8"), "hi", max_tokens=12, engine="xla").text + "\n"
    common = [
        command,
        "-m",
        folder,
        "-n",
        12,
        "--quantize",
        "int8",
        *(["hi"] if command == "generate" else []),
    ]
    assert run(*common, "--speculate", "lookup", stdin="hi\n").stdout == expected
    result = run(*common, "--draft", folder, "--tree-size", 4, "--guess-cost", 0, stdin="hi\n")
    assert result.stdout == expected
    assert "int8 weights" in result.stderr and "3.00 tokens a step" in result.stderr


@pytest.mark.parametrize("command", [["generate", "hi"], ["chat"], ["serve", "--port", 0]], ids=str)
def test_the_kv_cache_dtype_reaches_the_engine(folder, command, monkeypatch):
    def refuse(self, model, kv_cache_dtype, **options):
        raise ValueError(f"given {kv_cache_dtype}")

    monkeypatch.setattr(Engine, "__init__", refuse)
    assert "given fp8" in run(*command, "-m", folder, "--kv-cache-dtype", "fp8", status=1).stderr
    assert all(name in run(*command, "--kv-cache-dtype", "fp4", status=2).stderr for name in KV_CACHE_DTYPES)


@generate_and_chat
def test_a_template_argument_turns_thinking_off(command, tmp_path):
    write_scripted(tmp_path, [":", "[THINK]", "!", "4", "<|end|>"])
    common = [*command, "-m", tmp_path, "--engine", "xla"]
    assert run(*common, stdin="2+2?").stdout == "[THINK]!4\n"
    assert run(*common, "--template-arg", "enable_thinking=false", stdin="2+2?").stdout == "4\n"


def test_template_arguments_are_json_or_text(tmp_path):
    given = ["a=False", "b=None", "c=3", 'd="3"', 'e={"k": [true]}', "f=x = y", "g=", "h=none", "c=4.5"]
    template = "{{ raise_exception([a, b, c, d, e, f, g, h] | tojson) }}"
    (write_checkpoint(tmp_path) / "chat_template.jinja").write_text(template)
    result = run("generate", "-m", tmp_path, *(f"--template-arg={each}" for each in given), "hi", status=1)
    assert json.dumps([False, None, 4.5, "3", {"k": [True]}, "x = y", "", "none"]) in result.stderr


@pytest.mark.parametrize(
    ("argument", "cause"),
    [("thinking", "KEY=VALUE"), ("=1", "KEY=VALUE"), ("a-b=1", "KEY=VALUE"), ("a=[1", "JSON")],
)
def test_a_malformed_template_argument(argument, cause):
    assert cause in run("generate", "--template-arg", argument, "hi", status=2).stderr


def test_a_full_context_is_reported(folder):
    result = run("generate", "-m", folder, "--raw", "--engine", "xla", "x" * 250)
    assert len(result.stdout) == 6 + 1
    assert "context of 256 tokens is full" in result.stderr


def test_chat_takes_a_line_a_turn(folder):
    lines = "one\r\n\ntwo\n/reset\none\n/exit\nunread\n"
    result = run("chat", "-m", folder, "-n", 8, "--system", "Hi.", "--engine", "xla", stdin=lines)
    chat = Chat(load(folder), system="Hi.", max_tokens=8, engine="xla")
    first, second = chat.send("one").text, chat.send("two").text
    assert result.stdout.splitlines() == [first, second, first]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            ["generate", "-m", "./[red]absent\x1b[2J", "hi"],
            "The folder ./[red]absent\\x1b[2J does not exist.",
        ),
        (["generate", "--temperature", "-1", "hi"], "temperature"),
        (["generate", "--top-p", "2", "hi"], "top-p"),
        (["generate", "--min-p", "2", "hi"], "min-p"),
        (["chat", "--presence-penalty", "3"], "presence-penalty"),
        (["chat", "--stop", ""], "--stop must not be empty"),
        (["generate", ""], "empty"),
        (["generate", "--raw", "--template-arg", "a=1", "hi"], "cannot be combined with --raw"),
        (["generate", "--speculate", "lookup", "--draft", "other", "hi"], "cannot be combined"),
        (["generate", "--speculate", "lookup", "--guess-cost", "-1", "hi"], "0 or more, not -1"),
        (["chat", "--tree-size", "4"], "needs speculation"),
        (["bench", "gpt2", "--tokens", "65"], "1 to 64 tokens"),
        (["bench", "gpt2", "--page-size", "0"], "A page must hold"),
        (["bench", "gpt2", "--int8-cache", "--dtype", "float32"], "not supported with float32"),
        (["bench", "gpt2", "--kv-cache-dtype", "fp8", "--dtype", "float32"], "not supported with float32"),
        (["explain", "gpt2", "--kv-cache-dtype", "fp8", "--int8-cache"], "both int8 and fp8"),
        (["bench", "gpt2", "--compare"], "--compare needs"),
        (["bench", "llama-9"], "no shape named 'llama-9', only gpt2"),
        (["bench", "gpt2", "--batch", "257"], "1 to 256 rows"),
        (["bench", "gpt2", "--position", "1000"], "beyond the context"),
        (["bench", "gpt2", "--capacity", "150"], "needs a capacity from 192"),
        (["bench", "gpt2", "--capacity", str(10**9)], "has room for"),
        (["explain", "gpt2", "--position", "-1"], "position"),
        (["explain", "gpt2", "--model", "other"], "not both"),
        (["explain", "--graph", "stages.png"], ".svg or .dot"),
        (["profile", "--trace", "absent/trace.json"], "does not exist"),
    ],
)
def test_a_failure_is_one_line_on_stderr(arguments, cause):
    result = run(*arguments, status=1)
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ") and cause in line
    assert result.stdout == ""


def test_escapes_reach_a_pipe_but_not_a_terminal(capsys, monkeypatch):
    text = "\x1b]0;title\x07[red]é\n"
    terminal.write(text)
    assert capsys.readouterr().out == text
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal.write(text)
    assert capsys.readouterr().out == "\\x1b]0;title\\x07[red]é\n"


@pytest.mark.parametrize(("ending", "status"), [("interrupt", 130), ("closed pipe", 141)])
def test_an_endless_generation_ends_cleanly(ending, status, tmp_path):
    write_checkpoint(tmp_path, max_position_embeddings=2**16)
    with subprocess.Popen(
        [
            sys.executable,
            "-m",
            "jax_mpk.cli",
            "generate",
            "-m",
            tmp_path,
            "-n",
            "60000",
            "--engine",
            "xla",
            "hi",
        ],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    ) as process:
        assert process.stdout.read(1)
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        errors = process.stderr.read().decode()
    assert process.returncode == status
    assert "Traceback" not in errors and "Exception" not in errors


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("generate hi >&-", "stdout is closed"),
        ("doctor <&- >&-", "stdout is closed"),
        slow("generate - <&-", "stdin is closed"),
        ("chat <&-", "stdin is closed"),
        slow("bench --list >/dev/full", "No space left"),
    ],
)
def test_a_stream_that_cannot_be_used_is_named(line, cause):
    done = run_in_shell(line)
    [message] = done.stderr.splitlines()
    assert done.returncode == 1 and message.startswith("error: ") and cause in message


@pytest.mark.slow
def test_generate_needs_neither_stdin_nor_stderr(folder):
    done = run_in_shell('generate -m "$1" -n 4 --engine xla hi <&- 2>&-', folder)
    expected = generate(load(folder), "hi", max_tokens=4, engine="xla").text + "\n"
    assert (done.returncode, done.stdout) == (0, expected)


def test_bench_lists_its_shapes():
    assert run("bench", "--list").stdout.split() == list(SHAPES)


def test_bench_as_json_and_as_a_table(folder):
    arguments = ["bench", "--model", folder, "--position", 20, "--steps", 4, "--repeats", 1]
    document = json.loads(run(*arguments, "--json", "--contiguous").stdout)
    [result] = document["results"]
    assert (result["batch"], result["position"], result["capacity"]) == (1, 20, 148)
    assert result["speedup"] == result["timings"]["xla"]["step_us"] / result["timings"]["mpk"]["step_us"]
    bandwidth = document["bandwidth_gigabytes_per_second"]
    assert result["floor_us"] == pytest.approx(result["bytes_per_step"] / bandwidth / 1e3)

    table = run(*arguments, "--no-xla")
    assert " mpk " in table.stdout and " floor " in table.stdout and " xla " not in table.stdout
    assert "pages of 64: parity holds" in table.stderr


@pytest.mark.slow
def test_bench_compares_features_with_the_plain_step(folder):
    arguments = ["bench", "-m", folder, "--steps", 4, "--repeats", 1, "--no-xla", "--compare"]
    arguments += ["--quantize", "fp8", "--tokens", 4, "--page-size", 7, "--contiguous"]
    document = json.loads(run(*arguments, "--json").stdout)
    plain, other = document["results"]
    assert (plain["features"], other["features"]) == ([], ["fp8 weights", "4 tokens", "pages of 7"])
    ratio = other["timings"]["mpk"]["step_us"] / plain["timings"]["mpk"]["step_us"]
    assert document["time_over_plain"] == {str(folder): ratio}
    assert "the plain step's time" in run(*arguments).stdout


def test_explain_counts_the_bytes_of_each_kv_cache_dtype(folder):
    def bytes_read(*flags):
        report = run(
            "explain", "--model", folder, "--dtype", "bfloat16", "--target", "h100", "--json", *flags
        )
        return json.loads(report.stdout)["bytes_read"]

    plain, fp8, int8 = (bytes_read("--kv-cache-dtype", name) for name in KV_CACHE_DTYPES)
    assert fp8 < int8 == bytes_read("--int8-cache") < plain


def test_explain_needs_only_the_config(tmp_path):
    write_json(tmp_path / "config.json", CONFIG)
    arguments = ["explain", "--model", tmp_path, "--target", "h100", "--batch", 2, "--quantize", "int8"]
    report = json.loads(run(*arguments, "--json", "--graph", tmp_path / "stages.svg").stdout)
    assert report["kernels"] == 1 and report["hops"] > 0
    assert ElementTree.parse(tmp_path / "stages.svg").getroot().tag.endswith("svg")
    assert "stages" in run(*arguments, "--graph", tmp_path / "stages.dot").stdout
    assert "digraph" in (tmp_path / "stages.dot").read_text()


@pytest.mark.slow
def test_explain_plans_a_quarter_of_llama_70b_with_one_cpu():
    done = run_in_shell("explain llama-3.1-70b --devices 4 --target h100 --json")
    report = json.loads(done.stdout)
    assert (report["kernels"], report["slow_paths"]) == (1, [])
    assert report["bytes_read"] == pytest.approx(2 * 69.5e9 / 4, rel=0.01)


@pytest.mark.parametrize("command", [["generate", "hi"], ["chat"], ["bench"], ["explain"]])
def test_a_split_that_does_not_divide_is_refused(folder, command):
    result = run(*command, "--model", folder, "--devices", 2, stdin="hi", status=1)
    assert "3 attention heads cannot be split among 2 devices" in result.stderr


@pytest.mark.slow
def test_bench_on_several_devices_between_collectives(tmp_path):
    write_json(tmp_path / "config.json", CONFIG | {"intermediate_size": 96, "num_hidden_layers": 1})
    arguments = [
        "bench",
        "-m",
        tmp_path,
        "--devices",
        3,
        "--fallback",
        "--steps",
        2,
        "--repeats",
        1,
        "--json",
    ]
    [result] = json.loads(run(*arguments).stdout)["results"]
    assert (result["devices"], result["fallback"], list(result["timings"])) == (3, True, ["mpk", "xla"])


def test_explain_shows_the_program(tmp_path):
    write_json(tmp_path / "config.json", CONFIG)
    arguments = ["explain", "--model", tmp_path, "--target", "h100", "--show"]
    assert "== After match ==" in run(*arguments, "ir").stdout
    assert "== After schedule ==" in run(*arguments, "tasks").stdout
    assert run(*arguments, "source").stdout.count("#include") > 0


def test_profile_writes_a_trace_and_a_timeline(folder, tmp_path):
    trace, timeline = tmp_path / "trace.json", tmp_path / "timeline.svg"
    assert run("profile", "--model", folder, "--trace", trace, "--timeline", timeline).stdout.strip()
    assert json.loads(trace.read_text())["traceEvents"]
    assert ElementTree.parse(timeline).getroot().tag.endswith("svg")


def test_doctor_passes_here():
    report = run("doctor").stdout
    assert "FAIL" not in report
    for part in ("versions", "device", "driver", "C++ compiler", "matches XLA"):
        assert part in report


@pytest.mark.parametrize(
    ("plugins", "driver", "problem", "commands"),
    [
        ([], 13, None, "pip install 'jax[cuda13]'"),
        ([], 12, None, "pip install 'jax[cuda12]'"),
        ([12], 13, None, "pip install 'jax[cuda12]'"),
        ([12], None, None, "pip install 'jax[cuda12]'"),
        (
            [13],
            12,
            "only CUDA 12",
            "pip uninstall jax-cuda13-plugin jax-cuda13-pjrt && pip install 'jax[cuda12]'",
        ),
        (
            [12, 13],
            13,
            "both",
            "pip uninstall jax-cuda12-plugin jax-cuda12-pjrt && pip install 'jax[cuda13]'",
        ),
    ],
)
def test_the_advice_leaves_one_plugin_that_the_driver_supports(plugins, driver, problem, commands):
    assert f"`{commands}`" in cuda_advice.cure(plugins, driver)
    found = cuda_advice.problem(plugins, driver)
    assert problem in found if problem else found is None


def test_doctor_fails_a_driver_that_is_too_old_for_large_steps(tmp_path, run_python):
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-DDRIVER_VERSION=12000"]
    build(tmp_path / "libcuda.so.1", *flags, "tests/ffi/fake_driver.cc")
    script = "from jax_mpk.cli import doctor; doctor._on_gpu = lambda: True; doctor._driver()"
    assert "needs NVIDIA's driver 530" in run_python(
        script, status=1, LD_LIBRARY_PATH=tmp_path, JAX_PLATFORMS="cpu"
    )


def test_plugins_are_found_by_their_packages(tmp_path, monkeypatch):
    (tmp_path / "jax_cuda12_plugin-0.10.2.dist-info").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert cuda_advice.installed_plugins() == [12]


def test_doctor_gives_the_cure_for_a_missing_compiler(tmp_path):
    (tmp_path / "file").touch()
    broken = {"JAX_PLATFORMS": "cpu", "CXX": "no-such-compiler", "JAX_MPK_CACHE_DIR": str(tmp_path / "file")}
    done = subprocess.run(
        [sys.executable, "-m", "jax_mpk.cli", "doctor"],
        env=os.environ | broken,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    for part in ("FAIL  C++ compiler", "Cure: Install g++", "warn  kernel cache", "FAIL  parity"):
        assert part in done.stdout


def test_a_learned_draft_runs_beside_its_model_and_not_alone(tmp_path):
    target, draft = write_target(tmp_path), write_draft(tmp_path / "draft", "z-lab-dflash")
    common = ("generate", "hi", "--engine", "xla", "--max-tokens", 8, "--dtype", "float32", "--model")
    assert run(*common, target, "--draft", draft, "--guess-cost", 0).stdout == run(*common, target).stdout
    for command in (common, ("chat", "--model"), ("explain", "--model")):
        assert "DFlash draft, which cannot run alone" in run(*command, draft, status=1).stderr
