"""Keeps the values of secret variables out of what muster stores."""

import os
import re
from collections.abc import Mapping

_MIN_LENGTH = 8
_SECRET = r"SECRET|PASSW|CREDENTIAL|(?:^|_)(?:API)?KEY(?:_|$)"
# In machine learning a token is mostly a piece of text, and a variable about tokens a count or a marker.
_OF_TEXT = r"TOKENIZER|(?:^|_)(?:BOS|EOS|EOT|PAD|UNK|SEP|CLS|MASK|STOP|SPECIAL|PER)_TOKEN"
_NUMBER = r"[\d_,.]+(?:[eE][-+]?\d+|[kKmMbBtT])?"


def is_secret(name: str, value: str) -> bool:
    name = name.upper()
    if len(value) < _MIN_LENGTH:
        return False
    if re.search(_SECRET, name):
        return True
    if "TOKEN" not in name or re.search(_OF_TEXT, name):
        return False
    return name.endswith("TOKEN") or not re.fullmatch(_NUMBER, value)


class Redactor:
    def __init__(self, *tables: Mapping[str, str]) -> None:
        """The secrets are known by their names in these tables of variables."""
        secrets = {value for table in tables for name, value in table.items() if is_secret(name, value)}
        self._secrets = sorted(map(os.fsencode, secrets), key=len, reverse=True)

    def data(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, b"[secret]")
        return data

    def text(self, text: str) -> str:
        return self.data(text.encode(errors="backslashreplace")).decode()
