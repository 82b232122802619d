"""Holding a workload to NumPy code that was written by hand."""

import math

import numpy as np

import tilewright as tw
from tilewright.kernels.reference.reference import Reference

erf = np.vectorize(math.erf)


def assert_computes(workload, function, inputs=None):
    """Both `function`, given floats in float64, and the default kernel lie within the reference's tolerance."""
    reference = Reference(workload, inputs)
    with np.errstate(all="ignore"):
        wanted = np.asarray(function(*(x.astype(float) if x.dtype.kind == "f" else x for x in reference.inputs)))
        if wanted.dtype.kind == "f":
            wanted = wanted.astype(workload.outputs[0].dtype)
    assert reference.check(wanted) is None
    assert reference.check(tw.build(workload, threads=2)(*reference.inputs)) is None
