"""The tracer behind `@fuse`: it runs a Python function on stand-ins for its arrays and records a Graph."""

from fusec.frontend.tracing.function import TracedFunction
from fusec.frontend.tracing.inlining import inline
from fusec.frontend.tracing.values import TracedArray

__all__ = ["TracedArray", "TracedFunction", "inline"]
