"""Signs what the service hands out to get back later: cookies, links and sign-ins under way.

The key comes from the first admin token. So nothing has to be stored, and a note from one service
is good at the next leader.
"""

import hashlib
import hmac
from functools import cached_property
from typing import Literal, TypeVar

import msgspec
from itsdangerous import BadData, URLSafeSerializer

T = TypeVar("T")

# Each has a key of its own, so that one kind of note cannot pass for another. "itsdangerous" is for
# the cookie of a sign-in with a token: earlier releases signed those with that default salt.
Purpose = Literal["itsdangerous", "session", "link", "flow", "device"]


class Signer:
    def __init__(self, admin_token: str) -> None:
        self._admin_token = admin_token

    def sign(self, purpose: Purpose, note: object) -> str:
        return self._serializer(purpose).dumps(msgspec.to_builtins(note))

    def read(self, purpose: Purpose, signed: str, type_: type[T]) -> T | None:
        try:
            note = self._serializer(purpose).loads(signed.encode(errors="replace"))
            return msgspec.convert(note, type_)
        except (BadData, msgspec.ValidationError):
            return None

    def derive(self, label: str, seed: str) -> str:
        """A secret that only the service can work out from `seed`."""
        return hmac.new(self._key, f"{label}:{seed}".encode(), "sha256").hexdigest()

    def _serializer(self, purpose: Purpose) -> URLSafeSerializer:
        digest = {"digest_method": hashlib.sha256}
        return URLSafeSerializer(self._key, salt=purpose, signer_kwargs=digest)

    @cached_property
    def _key(self) -> bytes:
        # The key is not from the log, which auditors read. It is stretched, since a person may have
        # chosen the admin token, and any user could test guesses at it against their own cookie.
        secret = self._admin_token.encode(errors="surrogateescape")
        return hashlib.scrypt(secret, salt=b"gpuledger session", n=2**14, r=8, p=1)
