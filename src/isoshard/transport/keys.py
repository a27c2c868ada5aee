"""The keys with which ranks prove to each other that they belong to one job.

Gloo's listeners accept anyone, and so may a launcher's store. So a link reads nothing until its
peer has shown that it has the link's key, which mixes a value from the store with a secret. The
first rank draws the key that signs pickles, and it travels only over those links, masked.
"""

import contextlib
import hmac
import io
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from isoshard.runtime import environment, stores

# Takes the place of the user's secret file, for hosts that don't share that.
VARIABLE = "ISOSHARD_SECRET"
SIGNATURE_BYTES = 32


class SigningKey:
    def __init__(self, value: bytes | None = None) -> None:
        self._key = value or secrets.token_bytes(SIGNATURE_BYTES)

    def sign(self, data: bytes) -> bytes:
        return hmac.digest(self._key, data, "sha256")

    def verify(self, data: bytes, signature: bytes) -> None:
        if not hmac.compare_digest(self.sign(data), signature):
            raise PermissionError(
                f"A peer does not have this job's key. Either {VARIABLE} differs between the "
                "ranks, or their home folders do on one host, or a process outside the job has "
                f"interfered. Give all ranks the same {VARIABLE}, and start the job again."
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

    def wrap(self, other: "SigningKey") -> bytes:
        """`other`, in a form that only this key can read."""
        nonce = secrets.token_bytes(SIGNATURE_BYTES)
        return nonce + self._mask(nonce, other._key)

    def unwrap(self, message: bytes) -> "SigningKey":
        return SigningKey(self._mask(message[:SIGNATURE_BYTES], message[SIGNATURE_BYTES:]))

    def _mask(self, nonce: bytes, data: bytes) -> bytes:
        return bytes(a ^ b for a, b in zip(self.sign(b"mask " + nonce), data, strict=True))


class LinkKeys:
    """The keys of one meeting's links. All its ranks pass one unused `store`."""

    def __init__(self, store: Any) -> None:
        drawn = store.compare_set("key", "", secrets.token_hex())
        given = os.fsencode(os.getenv(VARIABLE, ""))
        is_private = stores.VARIABLE in os.environ and stores.is_file(store)
        from_file = b"" if given or is_private else user_secret()
        self._local = SigningKey(hmac.digest(given or from_file, drawn, "sha256"))
        self._remote = SigningKey(hmac.digest(given, drawn, "sha256"))
        # Public, and equal on ranks that have read one file.
        self.tag = hmac.digest(from_file, b"tag " + drawn, "sha256").hex()

    def for_peer(self, tag: str) -> SigningKey:
        """The tag comes from the store, so it counts only if the job may span several hosts."""
        return self._local if tag == self.tag or _launched_on_one_host() else self._remote


def _launched_on_one_host() -> bool:
    started = environment.launch()
    return started is not None and started.size > 1 and environment.on_one_host()


def user_secret() -> bytes:
    """The contents of a file that only this user can read, which the first job makes."""
    with contextlib.suppress(OSError, RuntimeError):  # there is no home that can keep it
        return _secret_in(Path.home() / ".isoshard-secret")
    try:
        return _secret_in(Path(tempfile.gettempdir(), f"isoshard-secret-{os.geteuid()}"))
    except OSError as error:
        raise PermissionError(
            f"Can't keep a secret in the home folder or the temporary one ({error}). Give all "
            f"ranks the same random {VARIABLE}."
        ) from None


def _secret_in(path: Path) -> bytes:
    if not os.path.lexists(path):
        # Linked once it is whole, since ranks start at the same moment.
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name) as draft:
            draft.write(secrets.token_hex().encode())
            draft.flush()
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & 0o077 or status.st_size < 32:
            raise PermissionError(f"{path} is too short, or is not this user's alone")
        return file.read()
