"""Keeps the values of secret variables out of what muster stores."""

import os
import re
from collections.abc import Mapping

_MIN_LENGTH = 8
_SECRET = r"SECRET|PASSW|CREDENTIAL|(?:^|_)(?:API)?KEY(?:_|$)"
# In machine learning a token is mostly a piece of text, and a variable about tokens a count or a marker.
_OF_TEXT = r"TOKENIZER|(?:^|_)(?:BOS|EOS|EOT|PAD|UNK|SEP|CLS|MASK|STOP|SPECIAL|PER)_TOKEN"
_OF_A_FILE = r"_(?:FILE|PATH|DIR|FOLDER)$"
_FILE_NAME = r"[/~.][\w./-]*\.\w+"  # with a dot, which base64 lacks
_NUMBER = r"[\d_,.]+(?:[eE][-+]?\d+|[kKmMbBtT])?"


def is_secret(name: str, value: str) -> bool:
    name = name.upper()
    is_path = re.search(_OF_A_FILE, name) or re.fullmatch(_FILE_NAME, value)
    if len(value) < _MIN_LENGTH or is_path:
        return False
    if re.search(_SECRET, name):
        return True
    if "TOKEN" not in name or re.search(_OF_TEXT, name):
        return False
    return name.endswith("TOKEN") or not (re.fullmatch(_NUMBER, value) or value.startswith("/"))


def secrets_in(table: Mapping[str, str]) -> list[str]:
    return [value for name, value in table.items() if is_secret(name, value)]


class Redactor:
    def __init__(self, *tables: Mapping[str, str]) -> None:
        """The secrets are known by their names in these tables of variables."""
        self._secrets: list[bytes] = []
        for table in tables:
            self.add(secrets_in(table))

    def add(self, secrets: list[str]) -> None:
        self._secrets = sorted({*self._secrets, *map(os.fsencode, secrets)}, key=len, reverse=True)

    def data(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, b"[secret]")
        return data

    def text(self, text: str) -> str:
        return self.data(text.encode(errors="backslashreplace")).decode()
