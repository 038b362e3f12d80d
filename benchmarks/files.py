"""`daskdep ingest` of a large table, and `daskdep report` of a large result."""

from functools import partial

import numpy as np
import pandas as pd

from benchmarks.harness import Row, make_paired_block, measure_command, write_store


def case_ingest(directory):
    values = np.random.default_rng(0).standard_normal((5000, 100))
    lines = pd.DataFrame(values).to_csv(header=False, float_format="%.6f").splitlines(keepends=True)
    file, batch_count = directory / "table.csv", 0
    with file.open("w") as stream:
        stream.write(",".join(["id", *(f"gene{index}" for index in range(100))]) + "\n")
        for file_bytes in (5e8, 5e9):
            while stream.tell() < file_bytes:
                stream.write("".join(f"s{batch_count}_{line}" for line in lines))
                batch_count += 1
            stream.flush()
            yield Row(
                f"`daskdep ingest` of a {file_bytes / 1e9:g} GB CSV with ids and 100 columns",
                measure_command("ingest", file, directory / f"study.zarr/table{batch_count}"),
            )


def case_report(directory):
    make_block, out = partial(make_paired_block, width=4), directory / "out.zarr"
    locations = write_store(directory / "in.zarr", make_block, 10_000_000, 250_000)
    measure_command("run", "cca", *locations.values(), "--out", out)
    yield Row("`daskdep report` of 10,000,000 rows of scores", measure_command("report", out))
