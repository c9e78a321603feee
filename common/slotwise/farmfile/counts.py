"""A farm file with the shared counts that were set since it was applied."""

import io
from collections.abc import Mapping
from contextlib import suppress

from ruamel.yaml import YAML

from slotwise.common.errors import InputError
from slotwise.common.units import canonical_resource
from slotwise.common.yamlfile import load_yaml
from slotwise.farmfile.model import Farm


def changed_counts(farm: Farm, counts: Mapping[str, int]) -> dict[str, int]:
    """Those of the counts that differ from the farm's own."""
    return {name: count for name, count in counts.items() if farm.resources[name].shared != count}


def farm_with_counts(farm: Farm, counts: Mapping[str, int]) -> Farm:
    recounted = {
        name: farm.resources[name].model_copy(update={"shared": count})
        for name, count in counts.items()
    }
    return farm.model_copy(update={"resources": farm.resources | recounted})


def text_with_counts(text: str, counts: Mapping[str, int]) -> str:
    """The file with these counts in the place of its own, and its comments and layout kept.

    Where a count is written once for several uses, the file's aliases are written out instead.
    """
    document = load_yaml(text)
    resources = dict(document.data["resources"])
    edits = []
    for key, settings in resources.items():
        if (count := counts.get(canonical_resource(key))) is not None:
            resources[key] = settings | {"shared": str(count)}
            edits.append((document.span(("resources", key, "shared")), str(count)))
    wanted = document.data | {"resources": resources}
    for (start, end), new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    with suppress(InputError):
        if load_yaml(text).data == wanted:
            return text
    written = io.StringIO()
    YAML().dump(wanted, written)
    return written.getvalue()
