"""Prints every FastAPI route that the Python files in the given folders declare, as "METHOD PATH"."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

METHODS = {"get", "post", "put", "patch", "delete", "head", "options"}


def keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((k.value for k in call.keywords if k.arg == name), None)


def path_of(node: ast.expr) -> str:
    match node:
        # The second form is os.environ.get with a default.
        case ast.Constant(value=str(path)) | ast.Call(args=[_, ast.Constant(value=str(path))]):
            return path
    return "/$" + ast.unparse(node)


def declared(source: str) -> Iterator[str]:
    prefixes: dict[str, str] = {}
    decorators: list[ast.expr] = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=ast.Name(id="APIRouter")) as call):
                if prefix := keyword(call, "prefix"):
                    prefixes[name] = path_of(prefix)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                decorators += node.decorator_list
    for decorator in decorators:
        match decorator:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=router), attr=verb), args=[first, *_]):
                path = prefixes.get(router, "") + path_of(first)
                if verb in METHODS:
                    yield f"{verb.upper()} {path}"
                elif verb == "websocket":
                    yield f"GET {path}"
                elif verb == "api_route":
                    methods = keyword(decorator, "methods")
                    yield from (f"{method} {path}" for method in (ast.literal_eval(methods) if methods else ["GET"]))


if __name__ == "__main__":
    files = [file for root in sys.argv[1:] for file in Path(root).rglob("*.py")]
    print(*sorted({route for file in files for route in declared(file.read_text())}), sep="\n")
