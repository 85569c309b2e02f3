"""What ptq knows of a runtime stays in targets/."""

import ast
import re
from pathlib import Path

import ptq_cli

PACKAGE = Path(ptq_cli.__file__).parent
NAMES = {"transformers", "vllm", "sglang", "gguf", "onnx", "mlx"}
# The library transformers is also how ptq runs any model, so importing it says nothing of a target.
IMPORTS = re.compile(r"(gguf|onnx\w*|mlx\w*|vllm|sglang|ptq_cli\.targets\.(?!registry|target)\w+)(\..*)?")


def knows_a_runtime(node):
    """Whether it imports a runtime's package or target, compares with a runtime's name, or asks if a file is GGUF."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        modules = [f"{node.module}.{each.name}" if hasattr(node, "module") else each.name for each in node.names]
        return any(IMPORTS.fullmatch(each) for each in modules if "targets.exports" not in each)
    if isinstance(node, ast.Compare | ast.MatchValue):
        return any(isinstance(each, ast.Constant) and each.value in NAMES for each in ast.walk(node))
    return "is_gguf" in (getattr(node, "id", None), getattr(node, "name", None))


def test_few_files_outside_the_targets_know_a_runtime():
    files = (each.relative_to(PACKAGE) for each in PACKAGE.rglob("*.py"))
    outside = (each for each in files if each.parts[0] not in ("targets", "formats", "kernel", "cli"))
    found = {
        str(each) for each in outside if any(map(knows_a_runtime, ast.walk(ast.parse((PACKAGE / each).read_text()))))
    }
    assert "recipe/settings.py" in found and len(found) <= 5, found
