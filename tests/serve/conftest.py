import pytest
from servers import ORIGIN, launched, write_conversing


@pytest.fixture(scope="session")
def conversing(tmp_path_factory):
    return write_conversing(tmp_path_factory.mktemp("conversing"))


@pytest.fixture(scope="session")
def server(conversing):
    """Runs one choice at a time, and lets three wait."""
    sizes = "--engine xla --max-batch 1 --prefill-chunk 32 --page-size 16"
    limits = "--max-queue 3 --max-body-bytes 40000 --max-prompt-tokens 1000"
    more = f"--template-arg note=<|pad|> --allow-origin {ORIGIN}"
    with launched(conversing, f"{sizes} {limits} {more}") as server:
        server.wait_until_healthy()
        yield server
