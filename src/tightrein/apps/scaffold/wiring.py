"""What needs no model: an app's skeleton, and its lines in the settings and the root URLconf."""

import ast

_APPS = (
    "from django.apps import AppConfig\n\n\nclass {}Config(AppConfig):\n"
    '    default_auto_field = "django.db.models.BigAutoField"\n    name = "{}"\n'
)


def skeleton(app: str) -> dict[str, str]:
    name = app.rpartition(".")[2].title().replace("_", "")
    return {"__init__.py": "", "apps.py": _APPS.format(name, app), "migrations/__init__.py": ""}


def installed(source: str, app: str) -> str | None:
    return _listed(source, "INSTALLED_APPS", f'"{app}"', first=False)


def routed(source: str, app: str) -> str | None:
    """The route comes first, since the last one may catch everything."""
    imports = [n for n in ast.parse(source).body if isinstance(n, ast.ImportFrom) and "urls" in (n.module or "")]
    lacking = sorted({"include", "path"} - {name.asname or name.name for each in imports for name in each.names})
    line = f"from django.urls import {', '.join(lacking)}" if lacking else ""
    route = f'path("{app.rpartition(".")[2]}/", include("{app}.urls"))'
    return _listed(source, "urlpatterns", route, first=True, needs=line)


def _listed(source: str, name: str, item: str, *, first: bool, needs: str = "") -> str | None:
    """Only adds lines, so that the diff need quote nothing of a file that may hold secrets."""
    lines, body = source.split("\n"), ast.parse(source).body
    for at, node in reversed(list(enumerate(body))):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and node.end_lineno:
            target, value = node.targets[0] if isinstance(node, ast.Assign) else node.target, node.value
            # Settings that only extend the list may be for development alone, while the route is for everywhere.
            if ast.unparse(target) != name or (not first and name in ast.unparse(value)):
                continue
            items = value.elts if isinstance(value, ast.List | ast.Tuple) else []
            end = (items[-1].end_lineno or 0) if items else node.end_lineno
            tall = end < node.end_lineno and value.lineno < items[0].lineno
            if tall and (first or lines[end - 1].partition("#")[0].rstrip().endswith(",")):
                lines.insert(value.lineno if first else end, f"{' ' * items[0].col_offset}{item},")
            else:
                lines.insert(node.end_lineno, f"{name} = [{item}, *{name}]" if first else f"{name} = [*{name}, {item}]")
            if needs:
                above = [each.end_lineno or 0 for each in body[:at] if isinstance(each, ast.Import | ast.ImportFrom)]
                lines.insert(max(above, default=node.lineno - 1), needs)
            return "\n".join(lines)
    return None
