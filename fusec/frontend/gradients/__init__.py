"""Differentiation of a Graph. It adds ordinary Ops, so gradients and tangents are fused like any other chain.

reverse       visits the Ops and their expressions, last first
derivatives   passes a cotangent through one elementwise operator
scattering    passes it through a read: `inversion` solves the subscripts, and those made of data give a Scatter
forward       reverses the reverse, which gives tangents
source        makes a Source of the gradients or the tangents of another
"""

from fusec.frontend.gradients.reverse import pull_back

__all__ = ["pull_back"]
