"""The rules of docs/architecture.md, checked on the source."""

import ast
import graphlib
import re

from tests.launch import ROOT

PACKAGE = ROOT / "gradcomp_lightning"
TREES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix("__init__").rstrip("."): ast.parse(
        path.read_text()
    )
    for path in [*PACKAGE.rglob("*.py"), *PACKAGE.glob("triton_kernels/*.py")]
}
FRAMEWORKS = {"lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "transformers"}
# What `torch.distributed` offers that sends nothing.
LOCAL_CALLS = {"get_rank", "get_world_size", "get_backend", "is_initialized", "HashStore"}
SET_UP_CALLS = {"init_process_group", "destroy_process_group", "ProcessGroup"}


def imports_of(module):
    """Absolute names, with those that are imported inside functions or only for type checking."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                full = f"{node.module}.{alias.name}"
                yield full if full.removeprefix("gradcomp_lightning.") in TREES else node.module


def our_imports_of(module):
    return {name.partition(".")[2] for name in imports_of(module) if name.startswith("gradcomp_lightning")}


def top(module):
    return module.partition(".")[0]


def test_imports_point_down_the_documented_layers():
    table = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text().split("\n## ")[0], re.MULTILINE)
    depth = {name: index for index, row in enumerate(table) for name in re.findall(r"`(\w+)(?:/|\.py)`", row)}
    modules = TREES.keys() - {"", "__main__"}
    assert set(map(top, modules)) == depth.keys()
    assert [(m, other) for m in modules for other in our_imports_of(m) if depth[top(other)] < depth[top(m)]] == []


def test_there_is_no_import_cycle():
    graph = {module: our_imports_of(module) for module in TREES}
    # The kernels are a plug-in, which the backend loads when an op first runs on a GPU.
    graph["ops.backend"] -= {"triton_kernels.twins", "triton_kernels.probe"}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == TREES.keys()


def test_only_the_top_layers_import_a_framework():
    users = {top(module) for module in TREES if FRAMEWORKS & set(map(top, imports_of(module)))}
    assert users == {"integrations", "cli"}


def test_local_sgd_knows_neither_ddp_nor_fsdp():
    imports = {name for module in TREES if top(module) == "local_sgd" for name in imports_of(module)}
    assert [name for name in imports if re.search("parallel|distributed", name)] == []


def test_only_comm_starts_a_collective():
    def calls(tree):
        functions = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
        return {name.rpartition(".")[2] for name in functions if name.startswith(("dist.", "torch.distributed."))}

    callers = {module for module, tree in TREES.items() if calls(tree) - LOCAL_CALLS - SET_UP_CALLS}
    assert callers == {
        "comm.link",
        "comm.objects",
        "comm.outbox",
        "comm.topology",
        "comm.elastic.link",
        "comm.elastic.member",
        "comm.elastic.shards",
    }


def private_names(tree):
    """Private attributes and modules that a file uses, other than those that it defines."""
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            ours = ast.unparse(node.value) in ("self", "cls", "super()")
            (defined if ours else names).add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            names.add(str(getattr(node.args[1], "value", "")))
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("gradcomp_lightning"):
            names.update(node.module.split("."), (alias.name for alias in node.names))
    customary = re.compile("__|_foreach_|_gradcomp|_replace$")
    return {name for name in names - defined if name.startswith("_") and not customary.match(name)}


def test_other_libraries_private_attributes_stay_in_their_files():
    allowed = re.compile(r"torch_compat|.*\.\w*internals")
    found = {module: private_names(tree) for module, tree in TREES.items() if not allowed.fullmatch(module)}
    assert {module: names for module, names in found.items() if names} == {}
    assert "_join_config" in private_names(TREES["sync.ddp.internals"])
