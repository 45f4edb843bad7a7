"""Models on a frozen backbone: with no head, as in `match` and `transfer` by default, or with trained adapters."""
