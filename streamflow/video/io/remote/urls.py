"""Which part of a URL names a video, and which only grants access to it for a while."""

import hashlib
import re

from streamflow.errors import shown_url

_SIGNATURE = re.compile(r"sig|(x-\w+-|q-)?signature", re.IGNORECASE)
# What S3 and its like, Google Cloud Storage, Azure and CloudFront put beside a signature. A name that might choose
# the video, such as "key" or "versionId", must not be here: two videos would then share an index.
_BESIDE_A_SIGNATURE = re.compile(
    r"x-\w+-(algorithm|credential|date|expires|signedheaders|security-token|content-sha256|signature-version)"
    r"|(aws|oss)accesskeyid|googleaccessid|expires|security-token|policy|key-pair-id|q-(ak|sign-algorithm|sign-time|key-time)"
    r"|s[teprvis]|s(pr|ip|rt|dd|cid)|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"(access_|auth_)?token|expires", re.IGNORECASE)
_VIDEO_NAME = re.compile(r".*\.(mp4|m4v|mov|mkv|webm|avi|ts|flv|mpg|ogv)", re.IGNORECASE)
# Saved states hold digests of names that these two made, so they can't change.
_PASSWORD = re.compile(r"(\b[A-Za-z][A-Za-z0-9+.-]*://[^\s/:]*):\S*@")
_RENEWED = re.compile(
    r"([?&;][\w.-]*(?:pass|pwd|token|secret|signature|sig|key|credential|auth)[\w.-]*=)[^&;\s'\"]*", re.IGNORECASE
)


def video_name(url: str) -> str:
    """Return `shown_url(url)`, and a digest of the hidden query if that may be what chooses the video."""
    if (shown := shown_url(url)) == url:
        return url
    plain = unsigned(url)
    if not shown_url(plain).endswith("***"):
        return shown
    address = re.sub(r"(?<=://)[^/]*@", "", plain, count=1)
    return shown + hashlib.blake2b(address.encode(errors="surrogatepass"), digest_size=4).hexdigest()


def without_credentials(url: str) -> str:
    """Return what stands for `url` in a dataset's fingerprint. It is only ever hashed, and is not fit to be shown."""
    return _RENEWED.sub(r"\1***", _PASSWORD.sub(r"\1:***@", url))


def unsigned(url: str) -> str:
    """Return a presigned URL without its signature, and any other URL as it is."""
    path, _, query = url.partition("?")
    fields = [(field.partition("=")[0], field) for field in query.split("&")]
    patterns = [_TOKEN] if _VIDEO_NAME.fullmatch(path) else []  # in "download?token=…" it chooses the video
    if any(_SIGNATURE.fullmatch(name) for name, _ in fields):
        patterns += [_SIGNATURE, _BESIDE_A_SIGNATURE]
    kept = [field for name, field in fields if not any(pattern.fullmatch(name) for pattern in patterns)]
    if len(kept) == len(fields):
        return url
    return f"{path}?{'&'.join(kept)}" if kept else path
