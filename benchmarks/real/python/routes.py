"""Prints every route that the installed vLLM can mount, under any flags, as "METHOD PATH"."""

import ast
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path

METHODS = {"get", "post", "put", "patch", "delete", "head", "options"}


def declared(source: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(func=ast.Attribute(attr=verb), args=[ast.Constant(value=str(path)), *_]) if path[:1] == "/":
                if verb in METHODS:
                    yield f"{verb.upper()} {path}"
                elif verb == "websocket":
                    yield f"GET {path}"
                elif verb in ("api_route", "add_api_route", "add_route", "mount"):
                    yield f"ANY {path}"


if __name__ == "__main__":
    entrypoints = Path(str(distribution("vllm").locate_file("vllm/entrypoints")))
    print(*sorted({route for file in entrypoints.rglob("*.py") for route in declared(file.read_text())}), sep="\n")
