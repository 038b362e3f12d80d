"""Runs benchmark cases, selected as MODULE[.CASE][:ARGUMENT,...]. By default it runs all."""

import importlib
import logging
import pkgutil
import sys
import tempfile
from pathlib import Path

import threadpoolctl
from dask.system import CPU_COUNT

SUPPORT_MODULES = ("__main__", "harness", "layouts", "single_cell_data")


def list_benchmark_modules():
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    return [module.name for module in modules if module.name not in SUPPORT_MODULES]


def print_markdown_table(rows):
    for index, row in enumerate(rows):
        if index == 0:
            print(f"| {' | '.join(row._fields).replace('_', ' ')} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(row)} |", flush=True)


def run_cases(selector):
    selector, _, arguments = selector.partition(":")
    module_name, _, requested_case = selector.partition(".")
    module = importlib.import_module(f"benchmarks.{module_name}")
    for name, function in list(vars(module).items()):
        case = name.removeprefix("case_")
        if name.startswith("case_") and requested_case in ("", case):
            print(f"\n{module_name}.{case}\n")
            with tempfile.TemporaryDirectory() as directory:
                print_markdown_table(function(Path(directory), *filter(None, arguments.split(","))))


def main(selectors):
    logging.getLogger("daskdep").setLevel(logging.ERROR)
    for selector in selectors or list_benchmark_modules():
        run_cases(selector)
    blas = next(info for info in threadpoolctl.threadpool_info() if info["user_api"] == "blas")
    print(f"\n{CPU_COUNT} cores; {blas['internal_api']} with {blas.get('architecture')} kernels.")


if __name__ == "__main__":
    main(sys.argv[1:])
