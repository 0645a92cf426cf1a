"""Time to the first 1,000 rows, and peak memory, for a small and a large file of each format.

  python -m benchmarks.large_files --gigabytes 1
  python -m benchmarks.large_files --gigabytes 10 --formats jsonl

It writes one file at a time to a temporary folder, reads it in a new process, and prints a Markdown table. Linux only.
"""

import argparse
import gzip
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peftbench.addons.data_files import records

FORMATS = ["txt", "jsonl", "jsonl.gz", "json", "csv", "parquet", "arrow"]
ROWS = 1000
BLOCK_ROWS = 10_000
ROW_BYTES = 1000


def write(path: Path, kind: str, blocks: int) -> None:
    """One block of random rows, repeated. JSON gets one line, and Parquet one row group for up to 64 Mi rows."""
    draw = random.Random(0)
    texts = [draw.randbytes(ROW_BYTES // 2).hex() for _ in range(BLOCK_ROWS)]
    if kind in ("parquet", "arrow"):
        import pyarrow.ipc
        import pyarrow.parquet

        table = pyarrow.concat_tables([pyarrow.table({"text": texts})] * blocks)
        if kind == "parquet":
            pyarrow.parquet.write_table(table, path, row_group_size=len(table), use_dictionary=False)
        else:
            with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
                writer.write_table(table)
        return
    start, end = {"json": (b"[", b"null]"), "csv": (b"id,text\n", b"")}.get(kind, (b"", b""))
    row = {"txt": "%s\n", "json": '{"text":"%s"},', "csv": "7,%s\n"}.get(kind, '{"text":"%s"}\n')
    block = "".join(row % text for text in texts).encode()
    if kind.endswith(".gz"):
        block = gzip.compress(block)
    with path.open("wb") as file:
        file.writelines([start, *[block] * blocks, end])


def read(path: str) -> None:
    start = time.perf_counter()
    count = sum(1 for _ in itertools.islice(records(path, "train", None, print), ROWS))
    seconds = time.perf_counter() - start
    assert count == ROWS
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])  # ru_maxrss is inherited.
    print(json.dumps({"seconds": seconds, "peak_bytes": 1024 * peak}))


def measure(kind: str, blocks: int, repeats: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"rows.{kind}")
        write(path, kind, blocks)
        runs = []
        for _ in range(repeats):
            with path.open("rb") as file:  # So that the rows come from the disk, not the page cache.
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            command = [sys.executable, "-m", "benchmarks.large_files", "--read", str(path)]
            runs.append(json.loads(subprocess.check_output(command)))
        seconds = sorted(run["seconds"] for run in runs)[repeats // 2]
        peak = max(run["peak_bytes"] for run in runs)
        return f"{path.stat().st_size / 1e6:,.0f} | {seconds * 1e3:.0f} | {peak / 2**20:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=1, help="the text in the large file")
    parser.add_argument("--formats", default=",".join(FORMATS))
    parser.add_argument("--repeats", type=int, default=3, help="the time is their median, and the memory their most")
    parser.add_argument("--read", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        return read(options.read)
    if unknown := set(options.formats.split(",")) - set(FORMATS):
        parser.error(f"--formats takes {', '.join(FORMATS)}, not {', '.join(unknown)}")
    large = max(1, round(options.gigabytes * 1e9 / (BLOCK_ROWS * ROW_BYTES)))
    print("| format | small: MB | ms | peak MiB | large: MB | ms | peak MiB |\n|---|---|---|---|---|---|---|")
    for kind in options.formats.split(","):
        print(f"| {kind} | {measure(kind, 1, options.repeats)} | {measure(kind, large, options.repeats)} |", flush=True)


if __name__ == "__main__":
    main()
