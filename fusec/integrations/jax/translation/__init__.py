"""Translates a jaxpr into a Graph, by running its equations on traced arrays."""

from fusec.integrations.jax.translation.source import JaxprSource

__all__ = ["JaxprSource"]
