"""Migration from format 5 to format 6, in which a forest's leaves can have a t prior."""

from dataclasses import replace

from pstrat.storage.schema import StoredFit


def migrate_format_5(stored: StoredFit) -> StoredFit:
    layout = stored.metadata["layout"]
    terms = [
        term | {"forest": term["forest"] and term["forest"] | {"leaf_degrees_of_freedom": 0.0}}
        for term in layout["terms"]
    ]
    return replace(stored, metadata=stored.metadata | {"layout": layout | {"terms": terms}})
