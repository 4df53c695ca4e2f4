"""Brings the schedules in tuning records of an older format to the present one. No file is rewritten."""

from __future__ import annotations

from typing import Any

from fusec.support.decoding import field_of


def schedule_of_format_1(fields: dict[str, Any], place: str) -> dict[str, Any]:
    """Format 1 has the same fields for all devices, and writes a CPU's schedule as one of a single thread."""

    def field(name: str, annotation: Any) -> Any:
        return field_of({"vectors": [], "transposed": False} | fields, name, annotation, place)

    common = {"tiles": field("tiles", dict), "blocks_per_processor": field("fill", int)}
    if field("threads", int) == 1:
        return common | {"vectors": field("vectors", list)}
    return common | {
        "threads": field("threads", int),
        "atom": field("atom", str),
        "stages": field("stages", int),
        "persistent": field("swept", str | None),
        "layout": {
            "to_store": "shared" if field("relayed", bool) else "registers",
            "to_product": "registers" if field("chained", bool) else "shared",
            "fastest": "rows" if field("transposed", bool) else "columns",
        },
    }
