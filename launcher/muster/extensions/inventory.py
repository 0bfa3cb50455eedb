"""The rank of `muster prebuild`: says what its node has built."""

import glob
import json
import os
import socket


def main(*_: str) -> None:
    folder = os.environ.get("TORCH_EXTENSIONS_DIR", "")
    built = {path.split("/")[-2] for path in glob.glob(glob.escape(folder) + "/*/*.so")} if folder else set()
    print(json.dumps({"host": socket.gethostname(), "folder": folder, "extensions": sorted(built)}))
