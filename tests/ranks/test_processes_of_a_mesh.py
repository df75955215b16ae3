"""Two processes on loopback, under `jax.distributed`. Run as a script, this is one of them."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
from meshes import decode, decode_many, decoder_arguments, mesh_of
from support.comparison import assert_correct

from jax_mpk import UnsupportedError, megakernel

STEPS = 8


def logits_of(step):
    mesh = mesh_of(2)
    return np.asarray(decode_many(step, mesh, STEPS)(*decoder_arguments())[0].addressable_data(0))


def test_two_processes_need_fallback_and_then_match_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    commands = [[sys.executable, __file__, address, str(number)] for number in range(2)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen(command, env=environment, cwd=tmp_path, **pipes) for command in commands]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    expected = logits_of(megakernel(decode))
    for number, output in enumerate(outputs):
        assert "spans several processes. Pass fallback=True" in output, output
        assert_correct(np.load(tmp_path / f"{number}.npy"), expected, expected)


if __name__ == "__main__":
    address, number = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(address, 2, number, coordinator_bind_address=address)
    try:
        logits_of(megakernel(decode))
    except UnsupportedError as error:
        print(error)
    np.save(f"{number}.npy", logits_of(megakernel(decode, fallback=True)))
