"""SQL stands only in stores, in db/ and in the migrations."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for folder in ("common", "service", "workers", "client")
    for path in (ROOT / folder).rglob("*.py")
}

STORE = re.compile(r"/store(/|\.py$)|/db/|/blobs/postgres\.py$")
SQL = re.compile(r"\b(SELECT\s|INSERT INTO|DELETE FROM|UPDATE \w+ SET)")


def is_sql(node):
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str) and bool(SQL.search(node.value))
    if isinstance(node, ast.ImportFrom):
        return node.module.startswith(("sqlalchemy", "slotwise.db.schema"))
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("Statement", "Query")


def test_sql_stands_only_in_stores():
    with_sql = {name for name, tree in SOURCES.items() if any(map(is_sql, ast.walk(tree)))}
    assert "service/slotwise/server/store.py" in with_sql
    assert {name for name in with_sql if not STORE.search(name)} == set()
