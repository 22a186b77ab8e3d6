"""Stand-ins for the secrets in a copy's settings. What code cannot read, it cannot put in a failure in any form."""

import ast
import re
from pathlib import Path

_NAME = re.compile(
    r"(?i)(secret|webhook)\w*$|(keys?|pass(word|wd|phrase)?s?|pwd?|token|salt|credentials?|authorization)$"
)
_PATH = re.compile(r"(?i)settings|secret|credential")
_SETS = re.compile(rb"(?m)^(\xef\xbb\xbf)?[A-Z_]*(INSTALLED_APPS|DATABASES|SECRET|PASSWORD|API_KEY)\w* *[:=\[]")
_WITHIN = re.compile(r"(?<=://)\S+(?=@)|(?i:(?<=password=)|(?<=token=)|(?<=key=))[^\s;&]+")
_LOOKUP = re.compile(r"(?i).*(env|environ|config|open|path|split|strip|read_text|\.(en|de)code|get(_\w+)?)(\.\w+)?")


def mask(root: Path, app: Path) -> None:
    """Covers settings that are not in use too, such as production's. The app itself must be tested as it is."""
    for file in root.rglob("*.py"):
        if file.is_symlink() or not file.is_file() or file.is_relative_to(app):
            continue
        data, package = file.read_bytes(), "" if file.with_name("apps.py").exists() else file.parent.name
        if _PATH.search(f"{package}/{file.name}") or _SETS.search(data):
            file.unlink()  # it may be read-only
            file.write_text(masked(data), encoding="utf-8")


def masked(source: bytes) -> str:
    """Without comments, which hold old secrets, but with each statement at its line, for tracebacks."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        return f"raise SyntaxError('tightrein cannot parse this file at line {getattr(error, 'lineno', 1)}')\n"
    names, known = set[str](), -1
    while len(names) > known:  # a secret may be set through other variables
        known = len(names)
        _hide(tree, names, secret=False)
    text = ""
    for node in tree.body:
        text += "\n" * (node.lineno - 1 - text.count("\n")) + ast.unparse(node) + "\n"
    return text


def _hide(node: ast.AST, names: set[str], *, secret: bool) -> None:
    def named(key: ast.AST | None) -> bool:
        word = ast.unparse(key).rstrip("]'") if key else ""
        return word in names or bool(_NAME.search(word))

    parts = [(each, secret) for each in ast.iter_child_nodes(node)]
    match node:
        case ast.Constant(str(text)):
            node.value = re.sub("[^=,]", "x", text) if secret else _WITHIN.sub("x:x", text)
        case ast.Constant(bytes(data)) if secret:
            node.value = re.sub(b"[^=]", b"x", data)
        case ast.Constant(int(number)) if secret and number > 999:
            node.value = 1000
        case ast.Name(name) if secret:
            names.add(name)
        case ast.Assign(targets, value):
            parts = [(value, any(named(part) for each in targets for part in getattr(each, "elts", [each])))]
        case ast.AnnAssign(target, _, ast.expr() as value) | ast.AugAssign(target, _, value):
            parts = [(value, named(target))]
        case ast.Dict(keys, values):
            parts = [(value, secret or named(key)) for key, value in zip(keys, values, strict=True)]
        case ast.keyword(name, value):
            parts = [(value, secret or bool(_NAME.search(name or "")))]
        case ast.Call(function, arguments, keywords):
            # The first argument of a look-up names a variable or a file. The others may be its default.
            lookup = bool(arguments and _LOOKUP.fullmatch(ast.unparse(function)))
            rest = secret or (lookup and named(arguments[0]))
            parts = [(each, rest and not (lookup and at == 0)) for at, each in enumerate(arguments)]
            parts += [(each, rest and each.arg != "encoding") for each in keywords]
            parts += [(function, secret)] if isinstance(function, ast.Attribute) and not lookup else []
        case ast.Subscript(value):
            parts = [(value, secret)]
        case ast.BinOp(op=ast.Div()):  # a path
            parts = []
    for part, hidden in parts:
        _hide(part, names, secret=hidden)
