"""The container runtimes that this host offers."""

import os
import shutil
import subprocess
from functools import cache

import structlog

from slotwise.bot.settings import BotSettings
from slotwise.common.images import APPTAINER, PODMAN, RUNTIME_KEY

log = structlog.get_logger()

_NOBODY = 65534


def find_runtimes(settings: BotSettings) -> dict[str, str]:
    """Returns the path of each. The operator narrows them by setting the dimension."""
    wanted = settings.labels.get(RUNTIME_KEY, [PODMAN, APPTAINER])
    paths = {name: shutil.which(name) for name in (PODMAN, APPTAINER) if name in wanted}
    found = {name: os.path.realpath(path) for name, path in paths.items() if path}
    return found if found and _has_user_namespaces() else {}


@cache
def _has_user_namespaces() -> bool:
    try:
        subprocess.run(
            ["unshare", "--user", "--map-root-user", "--mount", "true"],
            check=True,
            capture_output=True,
            user=_NOBODY if os.geteuid() == 0 else None,
        )
    except (OSError, subprocess.CalledProcessError) as error:
        log.info("images need user namespaces, which this host does not allow", cause=str(error))
        return False
    return True
