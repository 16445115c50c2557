"""AWS profiles, which obstore does not read. boto3 reads them for it."""

import os
from collections.abc import Mapping
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

from shardload.errors import CheckpointError

_KEYS = {"access_key_id", "credential_provider", "skip_signature"}
_ROLES = {"web_identity_token_file", "container_credentials_relative_uri", "container_credentials_full_uri"}
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
# botocore renews keys at least ten minutes before they expire.
_KEYS_LAST = timedelta(minutes=10)


def profile_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """Return what the user's profile adds to an S3 store's options, and a note for errors if it is not read."""
    name = os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE")
    given = _settings_in(options)
    paths = [os.environ.get(variable, default) for variable, default in _FILES.items()]
    has_files = any(os.path.isfile(os.path.expanduser(path)) for path in paths)
    if given & _KEYS or (not name and (given & _ROLES or not has_files)):
        note = " AWS_PROFILE is not read, since storage_options or AWS_* variables come first." if name else ""
        return {}, note
    if find_spec("boto3") is None:
        note = "AWS_PROFILE and ~/.aws are not read without boto3. Run `pip install boto3`, or pass keys."
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true" and not given & _ROLES:
            raise CheckpointError(note)  # obstore would ask the instance all the same
        return {}, f" {note}"
    try:
        return _from_boto3(name, given), ""
    except Exception as error:
        raise CheckpointError(f"The AWS profile {name or 'default'!r} cannot be used: {error}") from None


def _settings_in(options: Mapping[str, Any]) -> set[str]:
    """Return the settings that obstore is given. It takes each in any case, with or without `aws_`."""
    variables = {key: value for key, value in os.environ.items() if key.startswith("AWS_")}
    settings = {**variables, **options, **(options.get("config") or {})}
    return {key.lower().removeprefix("aws_") for key, value in settings.items() if value and value != "false"}


def _from_boto3(name: str | None, given: set[str]) -> dict[str, Any]:
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session(profile_name=name)
    if not name and ("default" not in session.available_profiles or session.get_credentials() is None):
        return {}
    if session.get_credentials() is None:
        raise ValueError("it has no keys. Run `aws configure`, or pass keys or skip_signature in storage_options")
    provider = Boto3CredentialProvider(session, ttl=_KEYS_LAST)
    provider()  # an expired sign-on fails here, with its own advice
    provider.config = {}
    added: dict[str, Any] = {"credential_provider": provider}
    if session.region_name and not given & {"region", "default_region"}:
        added["region"] = session.region_name
    if not given & {"endpoint", "endpoint_url", "endpoint_url_s3"}:
        endpoint = session.client("s3").meta.endpoint_url
        if not endpoint.endswith(".amazonaws.com"):
            added["endpoint"] = endpoint
    return added
