"""Wraps a method as a scikit-learn estimator."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import xarray as xr
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from daskdep.contract import Method
from daskdep.contract.signatures import ViewLike
from daskdep.errors import InputError
from daskdep.registry import load_method
from daskdep.results.query import find_array, list_arrays
from daskdep.results.transform import predict, transform


def _supports_predict(estimator: Estimator) -> bool:
    return estimator._resolve_method().predict is not None


class Estimator(TransformerMixin, BaseEstimator):
    """A method that supports `transform`, for `Pipeline` and `GridSearchCV`. X and y are its views.

    Parameters
    ----------
    method
        A method, such as `daskdep.cca`, or its name.
    output
        The array that `transform` returns, such as "x/scores". By default the method's first
        per-sample output.
    **parameters
        The method's parameters. Rows are paired by position, as scikit-learn expects.
    """

    def __init__(
        self,
        method: str | Callable[..., xr.DataTree],
        output: str | None = None,
        **parameters: object,
    ) -> None:
        self.method, self.output, self._parameters = method, output, parameters

    def _resolve_method(self) -> Method:
        return self.method if isinstance(self.method, Method) else load_method(str(self.method))

    def get_params(self, deep: bool = True) -> dict[str, object]:
        return {"method": self.method, "output": self.output, **self._parameters}

    def set_params(self, **parameters: Any) -> Self:
        self.method = parameters.pop("method", self.method)
        self.output = parameters.pop("output", self.output)
        self._parameters = self._parameters | parameters
        return self

    def fit(self, X: ViewLike, y: ViewLike | None = None) -> Self:
        """Run the method and store its result in `result_`. A single-view method ignores y."""
        method = self._resolve_method()
        if method.transform is None:
            raise InputError(f"{method.name} has no transform, so it cannot be an estimator.")
        takes_y = "y" in method.inputs or method.variadic_input is not None
        views = [X, y] if takes_y and y is not None else [X]
        options = {"join": "position"} if "join" in method.model.model_fields else {}
        self.result_ = method(*views, **options | self._parameters)
        self.n_features_in_ = self.result_["x/mean"].size
        return self

    def transform(self, X: ViewLike) -> np.ndarray:
        """Return `output` for the samples X, with shape (n_samples, n_outputs)."""
        check_is_fitted(self)
        transformed = transform(self.result_, x=X)
        if self.output is None:
            array = self._find_default_output(transformed)
        else:
            array = find_array(transformed, self.output)
        return array.to_numpy().reshape(array.sizes["sample"], -1)

    def _find_default_output(self, transformed: xr.DataTree) -> xr.DataArray:
        arrays = list_arrays(transformed)
        paths = (path.format(view="x") for path in self._resolve_method().outputs)
        return next(
            arrays[path] for path in paths if path in arrays and "sample" in arrays[path].dims
        )

    @available_if(_supports_predict)
    def predict(self, X: ViewLike) -> np.ndarray:
        """Return the predicted y for the samples X."""
        check_is_fitted(self)
        return predict(self.result_, x=X)["y/predicted"].to_numpy()

    def score(self, X: ViewLike, y: ViewLike) -> float:
        """Return the mean correlation between the scores of X and y, if the method has scores."""
        check_is_fitted(self)
        arrays = list_arrays(transform(self.result_, x=X, y=y, join="position"))
        if not {"x/scores", "y/scores"} <= arrays.keys():
            raise InputError(f"{self._resolve_method().name} has no default score; pass `scoring`.")
        return float(xr.corr(arrays["x/scores"], arrays["y/scores"], "sample").mean())
