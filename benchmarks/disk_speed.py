"""The default job, w8a16 without data, on 16 GB in Llama-3-8B's shapes, beside copying and hashing the same bytes.

    python benchmarks/disk_speed.py --folder SCRATCH [--rounds 2] [--device cuda]

SCRATCH needs 35 GB. Each run starts with the source out of the page cache, and ends with its result on the disk. The
copy reads each file once, and takes as many files at a time as there are cores.
"""

import argparse
import hashlib
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from processes import PTQ, measure
from synthetic import LLAMA_3_8B, generated

from ptq_cli.base.files import release_pages


def copy_and_hash(source: Path, folder: Path) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(1 << 20))
    with source.open("rb", buffering=0) as original, (folder / source.name).open("wb") as copy:
        while count := original.readinto(buffer):
            digest.update(buffer[:count])
            copy.write(buffer[:count])
        copy.flush()
        os.fsync(copy.fileno())
    return digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    model = generated(arguments.folder / "whole", LLAMA_3_8B, 32, 128256)
    files, seconds = sorted(model.glob("*.safetensors")), {"copy": [], "ptq": []}
    for name in [*seconds] * arguments.rounds:
        os.sync()
        for path in files:
            release_pages(path, 0, path.stat().st_size)
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
            start = time.perf_counter()
            if name == "copy":
                list(pool.map(copy_and_hash, files, [Path(folder)] * len(files)))
            else:
                peak = measure(*PTQ, "quantize", model, "-o", folder, "--device", arguments.device).peak_bytes
            seconds[name].append(time.perf_counter() - start)
        print(f"{name:6}{seconds[name][-1]:7.1f} s", flush=True)
    copy, ours = map(statistics.median, seconds.values())
    print(
        f"ptq takes {ours / copy:.2f} times as long, which is {copy / ours:.0%} of the limit, in {peak / 1e6:.0f} MB."
    )


if __name__ == "__main__":
    main()
