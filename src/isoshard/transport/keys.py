"""The key with which ranks prove to each other that they belong to one job.

Gloo's listeners accept anyone. So a link reads nothing until its peer has shown that it has the
key, and a pickle is loaded only if it was signed with it.
"""

import hmac
import io
import os
import secrets
from collections.abc import Iterator
from typing import Any

# A launcher's store may be open to others. This variable is then the part that they can't read.
VARIABLE = "ISOSHARD_SECRET"
SIGNATURE_BYTES = 32


class Key:
    def __init__(self, store: Any) -> None:
        """All ranks that pass one unused `store` get the same key."""
        drawn = store.compare_set("key", "", secrets.token_hex())
        self._key = hmac.digest(os.fsencode(os.getenv(VARIABLE, "")), drawn, "sha256")

    def sign(self, data: bytes) -> bytes:
        return hmac.digest(self._key, data, "sha256")

    def verify(self, data: bytes, signature: bytes) -> None:
        if not hmac.compare_digest(self.sign(data), signature):
            raise PermissionError(
                f"A peer does not have this job's key. Either {VARIABLE} differs between the "
                "ranks, or a process outside the job has connected as one of them. Give all ranks "
                "the same value, and start the job again."
            )

    def seal(self, data: bytes) -> bytes:
        framed = len(data).to_bytes(8) + data
        return self.sign(framed) + framed

    def unseal(self, joined: bytes) -> Iterator[bytes]:
        """The data of each of some sealed messages, which lie end to end."""
        stream = io.BytesIO(joined)
        while signature := stream.read(SIGNATURE_BYTES):
            length = stream.read(8)
            data = stream.read(min(int.from_bytes(length), len(joined)))
            self.verify(length + data, signature)
            yield data
