"""Products of a CSR matrix with a dense panel, whose rows are held in SIMD registers.

A loop over a row of run-time length is three times slower. Importing this module imports Numba.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.extending import models, register_model
from scipy.sparse import csr_array

from daskdep_workers.kernels.compiled import compile_lazily
from daskdep_workers.kernels.slicing import iter_slices

PANEL_BYTES = 128
"""The width of a panel: two cache lines, and four AVX2 registers."""

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


class _PanelRow(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype, self.length = dtype, 8 * PANEL_BYTES // dtype.bitwidth
        super().__init__(name=f"PanelRow({dtype})")


@register_model(_PanelRow)
class _PanelRowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row_type: _PanelRow) -> None:
        element = manager.lookup(row_type.dtype).get_value_type()
        super().__init__(manager, row_type, ir.VectorType(element, row_type.length))


def _get_row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """The first two arguments are a C-contiguous panel and the index of a row."""
    panel = context.make_array(signature.args[0])(context, builder, arguments[0])
    vector_type = context.get_value_type(_PanelRow(signature.args[0].dtype))
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(panel.data, vector_type.as_pointer()), [index])


@intrinsic
def _load_row(typing_context: Any, panel: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_row_pointer(context, builder, signature, arguments), align=4)

    return _PanelRow(panel.dtype)(panel, index), generate


@intrinsic
def _store_row(typing_context: Any, panel: Any, index: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[2], _get_row_pointer(context, builder, signature, arguments), align=4
        )

    return types.void(panel, index, row), generate


@intrinsic
def _add_scaled_row(typing_context: Any, total: Any, factor: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scalar = context.cast(builder, arguments[1], factor, row.dtype)
        zeros = ir.Constant(ir.VectorType(ir.IntType(32), row.length), None)
        vector = builder.insert_element(arguments[2], scalar, ir.IntType(32)(0))
        product = builder.fmul(
            builder.shuffle_vector(vector, vector, zeros), arguments[2], flags=["contract"]
        )
        return builder.fadd(arguments[0], product, flags=["contract"])

    return row(total, factor, row), generate


@compile_lazily
def add_product(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, panel: np.ndarray, out: np.ndarray
) -> None:
    """out += sparse @ panel."""
    for row in range(len(indptr) - 1):
        total = _load_row(out, row)
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            total = _add_scaled_row(total, data[entry], _load_row(panel, indices[entry]))
        _store_row(out, row, total)


@compile_lazily
def add_transposed_product(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, panel: np.ndarray, out: np.ndarray
) -> None:
    """out += sparse.T @ panel."""
    for row in range(len(indptr) - 1):
        source = _load_row(panel, row)
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column = indices[entry]
            _store_row(out, column, _add_scaled_row(_load_row(out, column), data[entry], source))


def multiply_by_panels(matrix: csr_array, dense: np.ndarray, *, transpose: bool) -> np.ndarray:
    """Return `matrix @ dense` or `matrix.T @ dense`, in the floating-point dtype of `dense`."""
    if len(dense) != matrix.shape[not transpose]:
        raise ValueError(f"Cannot multiply shapes {matrix.shape} and {dense.shape}.")
    kernel = add_transposed_product if transpose else add_product
    product = np.empty((matrix.shape[transpose], dense.shape[1]), dense.dtype)
    panel, out = (_allocate_panel(count, dense.dtype) for count in (len(dense), len(product)))
    for columns in iter_slices(dense.shape[1], panel.shape[1]):
        width = columns.stop - columns.start
        panel[:, :width], panel[:, width:], out[:] = dense[:, columns], 0, 0
        kernel(matrix.indptr, matrix.indices, matrix.data, panel, out)
        product[:, columns] = out[:, :width]
    return product


def _allocate_panel(row_count: int, dtype: np.dtype) -> np.ndarray:
    """Rows are aligned, so that none spans a third cache line."""
    buffer = np.empty((row_count + 1) * PANEL_BYTES, np.uint8)
    start = -buffer.ctypes.data % PANEL_BYTES
    return (
        buffer[start : start + row_count * PANEL_BYTES]
        .view(dtype)
        .reshape(row_count, PANEL_BYTES // dtype.itemsize)
    )
