"""`SLOTWISE_STORE_URL`. tests/interop has the tests that reach a store."""

import sys

import pytest

from slotwise.api.settings import ApiSettings
from slotwise.blobs.objects import ObjectStore
from slotwise.common.errors import InputError


def store_url(text):
    return ApiSettings.load(database_url="unused", store_url=text).store_url


def test_stray_spaces_and_a_last_slash_are_dropped():
    assert store_url(" s3://bucket/a/b/\r") == "s3://bucket/a/b"


@pytest.mark.parametrize("url", ["bucket", "s3://", "https://host/bucket", "s3://id:secret@bucket"])
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(InputError, match=r"SLOTWISE_STORE_URL.*s3://bucket/prefix") as refusal:
        store_url(url)
    assert "secret" not in str(refusal.value)


def test_without_the_library_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(InputError, match=r"slotwise\[s3\]"):
        ObjectStore("s3://bucket", database=None)
