"""Which failures of a storage server are tried again, by the run's files and by the data's reader."""

import errno
from unittest import mock

import pytest
import s3fs
from botocore.exceptions import ClientError, NoCredentialsError
from botocore.parsers import ResponseParserError
from s3fs.errors import translate_boto_error

from launcher.common.errors import UsageError
from launcher.storage import remote
from launcher.storage.files import location
from launcher.storage.remote import RemoteFile, RemotePath


class HttpError(Exception):
    """As in gcsfs.retry."""

    def __init__(self, code):
        self.code = code


class HttpResponseError(Exception):
    """As in azure.core.exceptions, which adlfs raises as it is or wraps."""

    def __init__(self, status_code):
        self.status_code = status_code


def wrapped(error):
    outer = RuntimeError("Failed to upload block")
    outer.__cause__ = error
    return outer


def from_s3(status, code):
    response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return translate_boto_error(ClientError(response, "PutObject"))


def after_a_broken_connection(error):
    error.__context__ = ConnectionResetError()
    return error


@pytest.mark.parametrize(
    ("error", "is_retried"),
    [
        (OSError("Forbidden: b/bucket/o\nno storage.objects.get access"), False),
        (after_a_broken_connection(OSError("Forbidden: b/bucket/o\n")), False),
        (HttpError(401), False),
        (HttpError(503), True),
        (HttpResponseError(403), False),
        (wrapped(HttpResponseError(403)), False),
        (wrapped(HttpResponseError(503)), True),
        (HttpResponseError(429), True),
        (ConnectionResetError(errno.ECONNRESET, "reset"), True),
        (HttpError(400), False),
        (HttpError(501), False),
        (from_s3(400, "RequestTimeout"), True),
        (from_s3(409, "ConditionalRequestConflict"), True),
        (from_s3(400, "SomethingNew"), False),
        (ResponseParserError("cut short"), True),
        (OSError(errno.EHOSTUNREACH, "No route to host"), True),
        (after_a_broken_connection(FileNotFoundError("perhaps")), True),
        (after_a_broken_connection(NoCredentialsError()), False),
        (OSError("Parquet magic bytes not found"), False),
        (KeyError("a parser's"), False),
    ],
)
@pytest.mark.parametrize(("kind", "refusal"), [(RemotePath, OSError), (RemoteFile, UsageError)])
def test_a_refusal_is_final_and_an_outage_is_not(error, is_retried, kind, refusal, monkeypatch):
    monkeypatch.setattr(remote, "_gave_up", -float("inf"))
    path, call = kind("memory://bucket"), mock.Mock(side_effect=[error, "content"])
    if is_retried:
        assert path.request(call) == "content"
    else:
        with pytest.raises(refusal):
            path.request(call)


def test_a_multipart_upload_whose_abort_fails_too_is_tried_again(s3, monkeypatch):
    """The server completes the upload and its reply is lost, so it knows no upload to abort."""
    monkeypatch.setattr(remote, "_gave_up", -float("inf"))
    monkeypatch.setattr(s3fs.S3FileSystem._pipe_file, "__defaults__", (5 * 2**20, None, "overwrite"))
    faults = {"POST": ["lose_reply"], "DELETE": ["no_such_upload"]}

    def fault_for(request):
        due = faults.get(request.split()[0])
        return due.pop() if due and "uploadId" in request else None

    s3.fault_for = fault_for
    content = bytes(range(256)) * 2**12 * 11
    (location(s3.url) / "shard").write_bytes(content)
    assert faults == {"POST": [], "DELETE": []}
    assert s3.files.cat_file(f"{s3.url}/shard") == content
