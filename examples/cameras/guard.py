"""The app has no login, so this decides whom it listens to and what they may open."""

import ipaddress
import re

from fastapi import HTTPException
from fastapi.responses import JSONResponse

HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",  # another site can't lay its own buttons over the page
    "Cross-Origin-Resource-Policy": "same-origin",  # nor show the pictures
    "X-Content-Type-Options": "nosniff",
}


def check_address(address, allow_files):
    """Let only streams through, whatever else an address could mean. A remote playlist opens no local file."""
    if not address.isprintable():
        raise HTTPException(422, "The address has a line break, or a character that can't be seen.")
    if not allow_files and not re.match(r"(rtsps?|rtmps?|https?|srt)://", address, re.IGNORECASE | re.ASCII):
        raise HTTPException(
            403,
            "An address starts with rtsp://, http://, rtmp:// or srt://. "
            "For files, devices and udp://, start the app with --allow-files.",
        )


def own_page_only(host_names):
    """Return middleware that refuses what a browser sends for another web site's page."""

    def is_own(host):
        # Another site can point its own name at this machine. It can't do that with a number.
        name = re.sub(r":\d+$", "", host).strip("[]").lower()
        try:
            return bool(ipaddress.ip_address(name))
        except ValueError:
            return name in {"localhost", *map(str.lower, host_names)}

    async def middleware(request, call_next):
        headers, host = request.headers, request.headers.get("host", "")
        if not is_own(host):
            return JSONResponse({"detail": "To use this host name, start the app with --allow-host."}, 403)
        follows_link = request.method == "GET" and request.scope["path"] == "/"
        other_origin = "origin" in headers and headers["origin"].partition("://")[2] != host
        other_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if (other_origin or other_site) and not follows_link:
            return JSONResponse({"detail": "The app answers only its own page."}, 403)
        response = await call_next(request)
        response.headers.update(HEADERS)
        return response

    return middleware
