"""Named as in torch: `store` for meeting on a store, `logging` for `get_logger`."""
