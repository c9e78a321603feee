"""The options of `bsub` that ask for hosts and memory, turned into resource requests."""

import os
import re
from typing import TYPE_CHECKING

from slotwise.common.errors import InputError, quoted
from slotwise.compat.lsf.configuration import UNIT_SETTING, conf_file, site_unit
from slotwise.compat.options import Options, last

if TYPE_CHECKING:
    from slotwise.farmfile.model import Farm

_BARE_MEMORY = re.compile(
    r"\b(?:mem|swp|maxmem|maxswp)\s*[<>=!]=?\s*[0-9.]++(?!\s*[A-Za-z]+\b(?!\s*\[))"
)
_RUSAGE = re.compile(r"rusage\s*\[[^\]]*\]", re.IGNORECASE)
_UNSCOPED = re.compile(
    r"\b(mem|swp|tmp)\s*=\s*[0-9.]++(?: *[KMGT]i?B?\b)?+(?![\w/])", re.IGNORECASE
)
_LOCAL_TYPE = re.compile(r"(\btype\s*[=!]?=\s*)local\b")
# Each task has its GPUs to itself, which is all that the first four ask for. The rest are hints.
_GPU_SETTINGS_MET = re.compile(
    r"mode=(shared|exclusive_process)|j_exclusive=(yes|no)|mps=no|aff=(yes|no)", re.IGNORECASE
)
# A bare number this large probably comes from a tool that found no lsf.conf, and so counted KB.
_SUSPICIOUS_LIMIT = 500_000


def slots_and_requests(options: Options) -> tuple[str | None, list[str]]:
    requests = [_translated(request) for request in options.get("-R", [])]
    slots = last(options, "-n") if "-n" in options else None
    if "-gpu" in options:
        requests.append(_gpu_request(last(options, "-gpu")))
    if "-m" in options:
        requests.append(_host_request(last(options, "-m")))
    if "-nnodes" in options:
        hosts = last(options, "-nnodes")
        slots = slots or hosts
        if not re.fullmatch(r"[1-9][0-9]{0,8}", hosts):
            raise InputError(f"-nnodes takes a number of hosts, not {quoted(hosts)}")
        if not slots.isdecimal() or int(slots) % int(hosts):
            raise InputError("with -nnodes, -n must be a multiple of the number of hosts")
        requests.append(f"span[ptile={int(slots) // int(hosts)}]")
    return slots, requests


def memory_limit(text: str, remarks: list[str]) -> str:
    size = text.removesuffix("!").strip()
    is_unit_known = conf_file() or os.environ.get(UNIT_SETTING)
    if size.isdecimal() and float(size) >= _SUSPICIOUS_LIMIT and not is_unit_known:
        remarks.append(f"-M {size} counts MB; `slotwise lsf-links` writes an lsf.conf that says so")
    return size + (site_unit() or "KB") if size[-1:].isdigit() else size


def default_scope(farm: "Farm", resource: str) -> str:
    """LSF reserves memory and disk for each host, unless the site says otherwise."""
    return farm.scope_of(resource) if getattr(farm.resources.get(resource), "per", "") else "host"


def lacks_scope(request: str) -> bool:
    return any(_UNSCOPED.search(section) for section in _RUSAGE.findall(request))


def with_scopes(request: str, farm: "Farm") -> str:
    """The request, with LSF's default scope written out where it is not Slotwise's."""

    def scoped(amount: re.Match[str]) -> str:
        is_per_host = default_scope(farm, amount[1]) == "host" and not farm.is_shared(amount[1])
        return amount[0] + "/host" * is_per_host

    return _RUSAGE.sub(lambda section: _UNSCOPED.sub(scoped, section[0]), request)


def _translated(request: str) -> str:
    # A tool that runs bsub with no shell may still quote the request as if for one.
    if quotes := re.fullmatch(r"""\s*(?:"([^"]*)"|'([^']*)')\s*""", request):
        request = quotes[1] or quotes[2] or ""
    request = _LOCAL_TYPE.sub(lambda match: match[1] + os.uname().machine.upper(), request)
    unit = site_unit() or "MB"
    return request if unit == "MB" else _BARE_MEMORY.sub(lambda match: match[0] + unit, request)


def _gpu_request(text: str) -> str:
    count, model = "1/host", ""
    for setting in text.replace(" ", "").split(":") if text != "-" else []:
        if number := re.fullmatch(r"num=([0-9]+)(/task|/host)?", setting.lower()):
            count = number[1] + (number[2] or "/host")
        elif named := re.fullmatch(r"gmodel=([\w.-]+)", setting, re.IGNORECASE):
            model = f"select[gpu_model=='{named[1]}'] "
        elif not _GPU_SETTINGS_MET.fullmatch(setting):
            raise InputError(f"-gpu does not support {quoted(setting)}; it takes num and gmodel")
    return f"{model}rusage[gpu={count}]"


def _host_request(text: str) -> str:
    hosts = text.split()
    if not hosts or not all(re.fullmatch(r"[\w.-]+", host) for host in hosts):
        raise InputError(f"-m takes plain host names, not {quoted(text)}")
    either = " || ".join(f"hname=='{host}'" for host in hosts)
    return f"select[{either}]"
