import pytest

from slotwise.common.images import full_reference, runtimes_for

EITHER, APPTAINER = ["podman", "apptainer"], ["apptainer"]


@pytest.mark.parametrize(
    ("image", "reference", "runtimes"),
    [
        ("python:3.13", "docker://docker.io/python:3.13", EITHER),
        ("docker://team/tool", "docker://docker.io/team/tool", EITHER),
        ("example.com/tool:1", "docker://example.com/tool:1", EITHER),
        ("localhost/tool", "docker://localhost/tool", EITHER),
        ("store:5000/tool", "docker://store:5000/tool", EITHER),
        ("--privileged", "docker://docker.io/--privileged", EITHER),
        ("oci-archive:a.tar", "oci-archive:a.tar", EITHER),
        ("a.sif", "a.sif", APPTAINER),
        ("/images/tool", "/images/tool", APPTAINER),
        ("oras://example.com/tool", "oras://example.com/tool", APPTAINER),
    ],
)
def test_a_reference_means_the_same_everywhere(image, reference, runtimes):
    assert (full_reference(image), runtimes_for(image)) == (reference, runtimes)
