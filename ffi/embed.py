"""Build step: `embed.py ROOT OUTPUT FILE...` writes the files as C++ initialisers of `Header`."""

import sys
from pathlib import Path


def _literal(data: bytes) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in data) + '"'


def main(root: Path, output: Path, *files: Path) -> None:
    rows = []
    for file in files:
        name, text = file.relative_to(root).as_posix().encode(), file.read_bytes()
        rows.append(f"{{{_literal(name)}, {{{_literal(text)}, {len(text)}}}}},\n")
    output.write_text("".join(rows))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
