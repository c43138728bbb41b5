"""Type names are unique, and only pstrat/designs/ depends on the class of a study design."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

from pstrat.designs.selection import DESIGN_CLASSES

PACKAGE = Path(__file__).resolve().parents[2] / "pstrat"
SYNTAX_TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
}
#: A saved fit records its design's `schema_name`, which loading looks up in `DESIGN_CLASSES`.
SERIALIZATION_NAMES = {"DESIGN_CLASSES", "schema_name"}
DESIGN_KIND_NAMES = {cls.__name__ for cls in DESIGN_CLASSES.values()} | SERIALIZATION_NAMES


def find_type_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(name=name) | ast.TypeAlias(name=ast.Name(id=name)):
                yield name.lstrip("_")


def find_design_kind_references(tree):
    """Return the names in `DESIGN_KIND_NAMES` that `tree` imports or uses."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
                names.add(name)
    return names & DESIGN_KIND_NAMES


def test_type_names_are_unique():
    paths_by_name = defaultdict(list)
    for path, tree in SYNTAX_TREES.items():
        for name in find_type_names(tree):
            paths_by_name[name].append(path)
    assert "StudyDesign" in paths_by_name
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}


def test_only_designs_and_their_serializer_refer_to_the_kind_of_design():
    references = {
        path: names
        for path, tree in SYNTAX_TREES.items()
        if not path.startswith("designs/") and (names := find_design_kind_references(tree))
    }
    assert references == {"storage/design.py": SERIALIZATION_NAMES}


@pytest.mark.parametrize(
    "source",
    [
        "from pstrat.designs.dose import DoseDesign as Dose",
        "isinstance(design, dose.DoseDesign)",
        "match design:\n    case MultiArmDesign(): pass",
        "design.schema_name == 'dose'",
    ],
)
def test_reference_to_the_kind_of_design_is_detected(source):
    assert find_design_kind_references(ast.parse(source))
