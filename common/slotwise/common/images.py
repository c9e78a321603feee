"""References to container images, and the runtimes that can read each kind."""

PODMAN, APPTAINER = "podman", "apptainer"

RUNTIME_KEY = "container_runtime"
"""The dimension in which a bot names its runtimes."""

SIF_SERVERS = ("library://", "oras://")

_ARCHIVES = ("docker-archive:", "oci-archive:")
_REGISTRY = "docker://"
_APPTAINER_ONLY = ("/", "./", "../", *SIF_SERVERS)


def runtimes_for(image: str) -> list[str]:
    """Returns the runtimes that can read an image, with the one to prefer first."""
    is_apptainers = image.startswith(_APPTAINER_ONLY) or image.endswith(".sif")
    return [APPTAINER] if is_apptainers else [PODMAN, APPTAINER]


def full_reference(image: str) -> str:
    """Spells out where an image comes from, so that every runtime on every host means the same."""
    if image.startswith(_ARCHIVES) or PODMAN not in runtimes_for(image):
        return image
    name = image.removeprefix(_REGISTRY)
    first, slash, _ = name.partition("/")
    has_host = slash and (first == "localhost" or "." in first or ":" in first)
    return f"{_REGISTRY}{name}" if has_host else f"{_REGISTRY}docker.io/{name}"
