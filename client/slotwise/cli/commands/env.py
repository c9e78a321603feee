import os
import shlex

from slotwise.common.errors import InputError
from slotwise.common.home import running_farm
from slotwise.terminal.output import JsonOption, print_json


def env(json: JsonOption = False) -> None:
    """Print the local farm's settings. Use it as `eval "$(slotwise env)"`."""
    farm = running_farm()
    if farm is None:
        raise InputError("the local farm is not running; start it with `slotwise up`")
    settings = {
        "SLOTWISE_SERVER": farm.server,
        "SLOTWISE_BACKEND": farm.backend,
        "SLOTWISE_TOKEN": farm.token,
        "SLOTWISE_DATABASE_URL": farm.database_url,
    }
    # One that is left from another farm has to be emptied.
    if farm.tls_ca or "SLOTWISE_TLS_CA" in os.environ:
        settings["SLOTWISE_TLS_CA"] = farm.tls_ca or ""
    if json:
        print_json(settings)
        return
    for name, value in settings.items():
        print(f"export {name}={shlex.quote(value)}")
