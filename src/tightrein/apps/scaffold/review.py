"""Reading code with `ast`: what a person should look at, and which tests check anything."""

import ast
import re
from collections.abc import Iterator

_CALLS = {
    "sql": "raw|extra|RawSQL|RunSQL|execute(many|script)?",
    "delete": "a?delete",
    "write": r"a?(save|create|update|get_or_create|update_or_create|bulk_\w+|create_(super)?user)",
}
_GUARD = (
    r"\w+_required|user_passes_test|(\w+Required|UserPassesTest)Mixin|has_perms?|is_(authenticated|staff|superuser)"
)
_NAMES = {
    "csrf": "csrf_exempt",
    "auth": rf"{_GUARD}|authenticate|a?log(in|out)|set_password|(permission|authentication)_classes|\w*_?permissions",
    "delete": r"DeleteView|Destroy\w*(View|Mixin)",
    "write": r"\w*(Create|Update)\w*View|ModelViewSet",
}
_DESTRUCTIVE = r"(Delete|Remove|Rename|Run)\w+|Alter(Field|ModelTable)"
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def flags(files: dict[str, tuple[str, str]]) -> list[tuple[str, str]]:
    """The kind and the place of each thing that a change adds or removes. `files` are the texts before and after."""
    trees = {path: (ast.parse(old), ast.parse(new)) for path, (old, new) in files.items()}
    found = []
    for path, pair in trees.items():
        old, new = (
            dict(_marks(path, tree, _writers([each[n] for each in trees.values()]))) for n, tree in enumerate(pair)
        )
        for sign, these, others in (("+", new, old), ("-", old, new)):
            for (kind, _, code), line in sorted(these.items(), key=lambda each: each[1]):
                if (kind, _, code) not in others and (sign == "+" or kind != "unguarded"):
                    found.append((kind, f"{sign} {path}:{line}  {code.splitlines()[0][:100]}"))
    return found


def _name(node: ast.AST) -> str:
    return str(getattr(node, "attr", getattr(node, "id", "")))


def _kinds(top: ast.AST, aliases: dict[str, str], writers: set[str]) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.walk(top):
        if isinstance(node, ast.Call):
            name = aliases.get(_name(node.func), _name(node.func))
            kind = next((kind for kind, names in _CALLS.items() if re.fullmatch(names, name)), "")
            related = name in ("add", "remove", "set", "clear") and ast.unparse(node.func).count(".") > 1
            if kind or related or name in writers:
                yield kind or "write", node
        elif isinstance(node, ast.Name | ast.Attribute):
            name = aliases.get(_name(node), _name(node))
            yield from ((kind, node) for kind, names in _NAMES.items() if re.fullmatch(names, name))


def _writers(trees: list[ast.Module]) -> set[str]:
    """The functions and methods that write, by themselves or through one another."""
    functions = [node for tree in trees for node in ast.walk(tree) if isinstance(node, _Function)]
    known, more = set[str](), True
    while more:
        found = {each.name for each in functions if any(kind in _CALLS for kind, _ in _kinds(each, {}, known))}
        found -= {"get", "post"}  # a view's own methods, which a query or a test client shares
        known, more = found, found != known
    return known


def _marks(path: str, tree: ast.Module, writers: set[str]) -> Iterator[tuple[tuple[str, str, str], int]]:
    aliases = {node.asname: node.name for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname}
    file = path.rpartition("/")[2]
    for top in tree.body:
        scope, found = getattr(top, "name", ""), list(_kinds(top, aliases, writers))
        if "/migrations/" in path:
            for node in ast.walk(top):
                if isinstance(node, ast.Call) and (code := ast.unparse(node)).startswith("migrations."):
                    kind = "destructive" if re.fullmatch(_DESTRUCTIVE, _name(node.func)) else "migration"
                    yield (kind, scope, code), node.lineno
        elif file == "models.py" and isinstance(top, ast.ClassDef):
            yield ("model", ast.dump(top), f"class {scope}"), top.lineno
        for kind, each in found:
            if kind == "sql" or not file.startswith("test"):  # tests write and log in as a matter of course
                yield (kind, scope, ast.unparse(each)), each.lineno
        if file in ("views.py", "urls.py") and any(kind in _CALLS for kind, _ in found):
            # Setting is_staff, or passing it back, checks nothing.
            gates = [*getattr(top, "decorator_list", ()), *getattr(top, "bases", ())]
            gates += [node.test for node in ast.walk(top) if isinstance(node, ast.If)]
            names = [aliases.get(_name(node), _name(node)) for gate in gates for node in ast.walk(gate)]
            if not any(re.fullmatch(_GUARD, name) and name != "login_not_required" for name in names):
                yield ("unguarded", ast.dump(top), scope or ast.unparse(top)), top.lineno


def assertions(source: str) -> dict[str, int]:
    """For each `Class.test_method`, the number of its assertions that can be reached and can fail."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    return {
        f"{group.name}.{test.name}": _count(test.body)
        for group in body
        if isinstance(group, ast.ClassDef)
        for test in group.body
        if isinstance(test, _Function) and test.name.startswith("test")
    }


def _count(nodes: list[ast.stmt] | list[ast.AST]) -> int:
    count = 0
    for node in nodes:
        if isinstance(node, ast.Return):
            break
        if getattr(node, "handlers", None) or isinstance(getattr(node, "test", None), ast.Constant):
            continue
        if isinstance(node, ast.Call) and _name(node.func).startswith("assert"):
            given = {ast.dump(each) for each in node.args}
            count += len(given) == len(node.args) and not all(isinstance(each, ast.Constant) for each in node.args)
        count += isinstance(node, ast.Assert) + _count(list(ast.iter_child_nodes(node)))
    return count
