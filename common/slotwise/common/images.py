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


def path_of(image: str) -> str | None:
    """The file or folder on the bot that an image is read from, or None if a server has it."""
    if image.startswith(_ARCHIVES):
        return image.partition(":")[2]
    if image.startswith((_REGISTRY, *SIF_SERVERS)) or PODMAN in runtimes_for(image):
        return None
    return image


def has_digest(image: str) -> bool:
    """Whether a reference to an image on a server always leads to the same content."""
    return "@sha256:" in image or (image.startswith("library://") and ":sha256." in image)


def full_reference(image: str) -> str:
    """Spells out where an image comes from, so that every runtime on every host means the same."""
    if image.startswith(_ARCHIVES) or PODMAN not in runtimes_for(image):
        return image
    name = image.removeprefix(_REGISTRY)
    first, slash, _ = name.partition("/")
    has_host = slash and (first == "localhost" or "." in first or ":" in first)
    return f"{_REGISTRY}{name}" if has_host else f"{_REGISTRY}docker.io/{name}"
