"""Times fusec beside other libraries."""
