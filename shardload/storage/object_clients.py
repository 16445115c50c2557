"""Making obstore's client for an address, from `storage_options` and the environment."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

WEB = ("http", "https")


class _Cloud(NamedTuple):
    prefix: str
    """A pattern. obstore takes an option with or without it, and a variable only with it."""
    endpoint_option: str


_CLOUDS = {
    **dict.fromkeys(("s3", "s3a"), _Cloud("aws_", "endpoint")),
    **dict.fromkeys(("az", "azure", "abfs", "abfss", "adl"), _Cloud("azure_(?:storage_)?", "endpoint")),
    "gs": _Cloud("google_", "base_url"),
}
_ENDPOINTS = ("endpoint", "endpoint_url", "endpoint_url_s3", "base_url")
# obstore panics if one of these is outside `client_options`.
_CLIENT_OPTIONS = re.compile(
    r"(allow|proxy|pool|http\d)_\w+|\w*timeout|user_agent|root_certificate|randomize_addresses|default_content_type"
)


def open_store(url: str, storage_options: Mapping[str, Any]) -> Any:
    """Return the client. Options that cannot be used raise a ValueError, or one of obstore's errors."""
    from obstore.store import HTTPStore, from_url  # it is an extra

    scheme = urlsplit(url).scheme
    options = {**storage_options, **(storage_options.get("config") or {})}
    options.pop("config", None)
    cloud = _CLOUDS.get(scheme)
    prefix = cloud.prefix if cloud else ""

    client = {"allow_http": scheme == "http", "read_timeout": "30s", "timeout": "600s"}
    if cloud is not None:
        _drop_what_the_address_says(url, options, prefix)
        client["allow_http"] = _settle_endpoint(options, cloud)
    for key in list(options):
        if _CLIENT_OPTIONS.fullmatch(name := _plain_name(key, prefix)):
            client[name] = options.pop(key)
    options["client_options"] = client | options.get("client_options", {})
    options.setdefault("retry_config", {"max_retries": 0})  # the fetcher retries, also what obstore would not
    # from_url would take some web addresses for buckets, and go looking for their keys.
    return (HTTPStore.from_url if scheme in WEB else from_url)(url, **options)


def _drop_what_the_address_says(url: str, options: dict[str, Any], prefix: str) -> None:
    """obstore refuses an option that repeats the address, such as the account of `abfss://container@account...`."""
    bucket, _, host = urlsplit(url).netloc.partition("@")
    stated = dict.fromkeys(("bucket", "bucket_name", "container_name"), bucket)
    if host:
        stated["account_name"] = host.partition(".")[0]
    for key in list(options):
        name = _plain_name(key, prefix)
        if name in stated and options.pop(key) != stated[name]:
            raise ValueError(f"the address has the {name} {stated[name]!r}, and `{key}` is another. Leave that out")


def _settle_endpoint(options: dict[str, Any], cloud: _Cloud) -> bool:
    """Put any spelling of the endpoint under the name that obstore takes. Return whether plain HTTP is asked for."""
    variables = _variables(cloud.prefix)
    keys = [key for key in options if _plain_name(key, cloud.prefix) in _ENDPOINTS]
    given = {str(endpoint) for endpoint in map(options.pop, keys) if endpoint}
    if len(given) > 1:
        raise ValueError(f"{' and '.join(keys)} give different endpoints. Keep one of them")
    if given:
        (endpoint,) = given
        options[cloud.endpoint_option] = endpoint
        if variables.get("endpoint_url_s3", endpoint).rstrip("/") != endpoint.rstrip("/"):
            raise ValueError(f"obstore would use AWS_ENDPOINT_URL_S3 in place of `{keys[0]}`. Unset that variable")

    endpoints = given or {variables[name] for name in _ENDPOINTS if name in variables}
    schemes = {urlsplit(endpoint).scheme for endpoint in endpoints}
    if not schemes <= set(WEB):
        raise ValueError("its endpoint must start with https:// or http://")
    schemes.add(urlsplit(variables.get("endpoint_url_sts", "")).scheme)
    return "http" in schemes or variables.get("allow_http", "").lower() in ("1", "true", "on", "yes", "y")


def _variables(prefix: str) -> dict[str, str]:
    """Return the cloud's environment variables, under the names of options."""
    names = [name for name in os.environ if re.match(prefix.upper(), name) and os.environ[name]]
    return {_plain_name(name, prefix): os.environ[name] for name in names}


def _plain_name(key: str, prefix: str) -> str:
    return re.sub(f"^{prefix}", "", key.lower())
