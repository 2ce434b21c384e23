"""Decides who is answered."""

import hmac
import ipaddress
import urllib.parse
from collections.abc import Mapping

from carls_lite._http.limits import Refusal


class Door:
    """Of a server that was asked to listen on `host`, and does so on the IP `address`."""

    def __init__(self, host: str, address: str, token: bytes | None) -> None:
        self._names = {"localhost", host.lower()}
        self._is_loopback = ipaddress.ip_address(address).is_loopback
        self._token = token and token.strip()

    def check(self, headers: Mapping[str, str]) -> None:
        if self._token:
            scheme, _, token = headers.get("Authorization", "").partition(" ")
            given = token.strip().encode(errors="surrogateescape")
            if not hmac.compare_digest(given, self._token) or scheme.lower() != "bearer":
                raise Refusal(401, "The token is missing or wrong.")
        elif self._is_loopback:
            # A browser on this machine sends requests for any web page, and these name its site.
            for name, start in (("Host", "//"), ("Origin", "")):
                if name in headers and not self._is_here(start + headers[name]):
                    raise Refusal(
                        403,
                        f"The header {name} is {headers[name][:200]!r}, but a server on loopback "
                        "without a token answers only to localhost. Behind a proxy, give it a "
                        "--token-file, or have the proxy send Host: localhost and no Origin.",
                    )

    def _is_here(self, url: str) -> bool:
        try:
            host = urllib.parse.urlsplit(url).hostname or ""
            return host in self._names or ipaddress.ip_address(host).is_loopback
        except ValueError:
            return False
