"""What is wrong with a user's probe file, found without running it."""

import ast
import inspect
from pathlib import Path
from types import CodeType

from preflight.errors import UsageError


def check_probe(path: Path) -> None:
    try:
        tree = ast.parse(path.read_bytes(), str(path))
        module = compile(tree, path, "exec", dont_inherit=True)
    except OSError as error:
        raise UsageError(f"cannot read the probe {path}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"the probe {path} is not valid Python: {error}") from None
    star_import = any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree))
    if "probe" not in module.co_names and not star_import:
        raise UsageError(f"the probe {path} does not define probe(ctx)")
    for function in (each for each in module.co_consts if isinstance(each, CodeType) and each.co_name == "probe"):
        if function.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise UsageError(f"probe(ctx) in {path} must be a plain function, not an async one")
        if function.co_flags & inspect.CO_GENERATOR:
            raise UsageError(f"probe(ctx) in {path} yields, so its body would never run")
        if not (function.co_argcount or function.co_flags & inspect.CO_VARARGS):
            raise UsageError(f"probe() in {path} must take one argument, ctx")
