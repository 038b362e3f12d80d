"""What a result stores of a view's selection and steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from daskdep.views.preprocessing import OutlierBounds
from daskdep.views.steps.arguments import Anomalies, Detrend, Resample, StepArguments
from daskdep.views.steps.regression import TimeRegressors
from daskdep.views.view import Selection


@dataclass(frozen=True)
class FittedSteps:
    """The selection and steps of a view, and the parameters that the steps have learned."""

    sel: Selection = field(default_factory=dict)
    steps: tuple[StepArguments, ...] = ()
    source_shape: tuple[int, int] = (0, 0)
    """The numbers of samples and of features before the selection."""
    parameters: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By output name. The last axis is that of all selected features."""
    outlier_bounds: OutlierBounds | None = None
    """They apply before the first step that combines samples, which would spread an outlier."""
    regressors: TimeRegressors | None = None
    """Of the aligned samples, during a fit with anomalies or detrend."""

    @property
    def combines_samples(self) -> bool:
        return any(isinstance(step, Anomalies | Detrend | Resample) for step in self.steps)

    def has_step(self, step_type: type[StepArguments]) -> bool:
        return any(isinstance(step, step_type) for step in self.steps)

    def select_samples(self, selection: slice | np.ndarray) -> FittedSteps:
        return replace(self, regressors=self.regressors and self.regressors.take(selection))

    def make_design(self, indices: np.ndarray) -> np.ndarray:
        """Return the regressors of anomalies and detrend for some samples, without an intercept.

        Regressing them out on the training rows of a fold removes what the steps have learned from
        the held-out rows. The columns are the same for any `indices`, and there may be none.
        """
        if self.regressors is None:
            return np.empty((len(indices), 0))
        periods, _, times = self.regressors
        indicators = periods[indices, None] == np.unique(periods)[1:]
        trend = (times[indices, None] - times.mean()) / times.std()
        return np.hstack([indicators, trend[:, : int(self.has_step(Detrend))]])
